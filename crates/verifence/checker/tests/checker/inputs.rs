//! Seeded inputs: mostly small numbers, which get past checks, and numbers at the edges.

use fastrand::Rng;
use limen_checker::{Contents, Input, Map, MapKind};

/// The first inputs have one word throughout their maps.
const UNIFORM: [u64; 4] = [0, 1, u64::MAX, 7];
const EDGES: [u64; 10] = [
    255,
    256,
    511,
    4096,
    0xffff,
    0x7fff_ffff,
    0xffff_ffff,
    1 << 32,
    1 << 63,
    0xffff_8880_0000_0000,
];

pub fn inputs(maps: &[Map], seed: u64, count: usize) -> Vec<Input> {
    let mut rng = Rng::with_seed(seed);
    (0..count)
        .map(|index| input(maps, &mut rng, UNIFORM.get(index).copied()))
        .collect()
}

fn input(maps: &[Map], rng: &mut Rng, uniform: Option<u64>) -> Input {
    let length = if rng.bool() {
        rng.usize(14..24)
    } else {
        rng.usize(24..100)
    };
    let mut packet: Vec<u8> = (0..length).map(|_| word(rng).to_le_bytes()[0]).collect();
    // BPF_PROG_TEST_RUN refuses short frames of some protocols, and none of this one.
    packet[12] = 0x88;
    let maps = maps
        .iter()
        .map(|map| (map.id, contents(map, rng, uniform)))
        .collect();
    Input {
        packet,
        maps,
        random: rng.u32(..),
        ..Input::default()
    }
}

fn contents(map: &Map, rng: &mut Rng, uniform: Option<u64>) -> Contents {
    let keys: Vec<u64> = match map.kind {
        MapKind::Array | MapKind::PerCpuArray => (0..map.entries.into()).collect(),
        MapKind::Hash => (0..8).filter(|_| rng.u8(..4) > 0).collect(),
        _ => Vec::new(),
    };
    let mut value = || {
        (0..map.value_size / 8)
            .flat_map(|_| uniform.unwrap_or_else(|| word(rng)).to_le_bytes())
            .collect()
    };
    keys.into_iter().map(|key| (key, value())).collect()
}

fn word(rng: &mut Rng) -> u64 {
    match rng.u8(..20) {
        0..8 => rng.u64(..8),
        8..14 => rng.u64(..50),
        14..17 => rng.u64(1..34).wrapping_neg(),
        17..19 => rng.choice(EDGES).unwrap(),
        _ => rng.u64(..),
    }
}
