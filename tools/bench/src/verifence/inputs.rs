//! The inputs that the checker runs a real program on.

use std::collections::BTreeMap;

use fastrand::Rng;
use limen_audit::Translation;
use limen_checker::Input;

/// A program that takes packets gets as many again, inside a tunnel.
const INPUTS: u64 = 48;

/// A frame whose headers are often right, and which is often cut short.
fn packet(rng: &mut Rng) -> Vec<u8> {
    let mut bytes = vec![2; 12];
    for _ in 0..rng.u8(..6).saturating_sub(3) {
        bytes.extend([0x81, 0, 0, 1]);
    }
    let protocol = rng.choice([6, 6, 17, 17, 1, 58, 0, 4]).unwrap_or(0);
    match rng.u8(..8) {
        0 => bytes.extend([8, 6, 0, 1, 8, 0, 6, 4, 0, 1]),
        1..4 => bytes.extend([0x86, 0xdd, 0x60, 0, 0, 0, 0, 64, protocol, 64]),
        _ => bytes.extend([
            8,
            0,
            0x45 + rng.u8(..8) / 6,
            0,
            0,
            84,
            0,
            0,
            0,
            0,
            64,
            protocol,
        ]),
    }
    bytes.extend((0..160).map(|_| rng.u8(..) & rng.choice([0, 1, 0x57, 0xff]).unwrap_or(0)));
    if rng.bool() {
        bytes.truncate(rng.usize(..80));
    }
    bytes
}

/// A frame inside Generic UDP Encapsulation with a list of hops, as cls_redirect expects it.
fn tunnelled(rng: &mut Rng) -> Vec<u8> {
    const ETHERNET: usize = 14;
    let (inner, hops) = (packet(rng), rng.u8(..4));
    let protocol = if inner.get(12) == Some(&0x86) { 41 } else { 4 };
    let mut bytes = vec![2; 12];
    bytes.extend([8, 0, 0x45, 0, 0, 200, 0, 0, 0, 0, rng.u8(..4), 17]);
    // The addresses and ports are 0, which is what an object that nobody has configured looks for.
    bytes.extend([0; 18]);
    let flags = rng.u8(..4) << 2;
    bytes.extend([1 + hops, protocol, 0, 0, flags, 0, rng.u8(..2), hops]);
    bytes.extend([10, 0, 0, 1].repeat(hops.into()));
    bytes.extend(inner.iter().skip(ETHERNET));
    bytes
}

pub fn inputs(translation: &Translation, has_packet: bool) -> Vec<Input> {
    let maps = translation.maps.iter();
    let constants = maps.filter_map(|map| Some((map.id, [(0, map.constants.clone()?)].into())));
    let constants: BTreeMap<_, _> = constants.collect();
    let input = |seed| {
        let mut rng = Rng::with_seed(seed);
        Input {
            packet: if seed < INPUTS {
                packet(&mut rng)
            } else {
                tunnelled(&mut rng)
            },
            maps: constants.clone(),
            random: rng.u32(..),
            full: seed % 8 == 7,
            tail_calls: u8::from(seed % 4 == 3),
            seed: Some(seed),
        }
    };
    (0..INPUTS * if has_packet { 2 } else { 1 })
        .map(input)
        .collect()
}
