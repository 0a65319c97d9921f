//! What the defences cost in time: the JIT's own machine code, run on this CPU in user space.
//!
//! A guest's kernel compiles each program three ways. Only the addresses of maps and helpers are
//! then changed, to those of stand-ins.

mod helpers;
mod image;

use anyhow::{Context, Result, ensure};
use limen_checker::insn::{BARRIER, Insn};

use super::own::{Own, VARIANTS};
use crate::Report;
use crate::clock::{Clock, time};
use crate::report::{interleave, paired};
use helpers::{HEADROOM, Packet};
use image::Image;

/// Flows, or threads. The events go through them in turn.
const FLOWS: usize = 256;
/// Of all flows, in each round.
const REPEATS: usize = 200;
const ROUNDS: usize = 41;

const XDP_DROP: u32 = 1;
const XDP_PASS: u32 = 2;
const XDP_TX: u32 = 3;
const TCP: u8 = 6;
const SERVICE: [u8; 4] = [192, 0, 2, 1];
const HTTP: u16 = 80;
const TELNET: u16 = 23;
/// As in `balancer.bpf.c`.
const SERVERS: u8 = 12;

type Frame = [u8; 64];

struct Workload {
    /// That of the program.
    name: &'static str,
    fill_maps: fn(&mut Image) -> Result<()>,
    /// What the program must return for a flow that it has seen before.
    expected: fn(usize) -> u32,
}

const WORKLOADS: [Workload; 3] = [
    Workload {
        name: "filter",
        fill_maps: |image| {
            for flow in (0..FLOWS).step_by(8) {
                image.set("sources", &source(flow), &[1])?;
            }
            image.set("ports", &u32::from(TELNET).to_le_bytes(), &[1])
        },
        expected: |flow| match flow % 8 == 0 || port(flow) == TELNET {
            true => XDP_DROP,
            false => XDP_PASS,
        },
    },
    Workload {
        name: "balancer",
        fill_maps: |image| {
            for server in 0..SERVERS {
                image.set("servers", &[server, 0, 0, 0], &[198, 51, 100, server])?;
            }
            let service = [&[0; 4], &SERVICE[..], &[0; 2], &HTTP.to_be_bytes(), &[TCP]];
            image.set("services", &service.concat(), &[1])
        },
        expected: |flow| if port(flow) == HTTP { XDP_TX } else { XDP_PASS },
    },
    Workload {
        name: "tracer",
        fill_maps: |_| Ok(()),
        expected: |_| 1,
    },
];

fn source(flow: usize) -> [u8; 4] {
    [203, 0, 113, flow.to_le_bytes()[0]]
}

fn port(flow: usize) -> u16 {
    if flow % 16 == 5 { TELNET } else { HTTP }
}

/// Ethernet, IPv4 and the ports of TCP.
fn frame(flow: usize) -> Frame {
    let ip = [8, 0, 0x45, 0, 0, 50, 0, 0, 0, 0, 64, TCP, 0, 0];
    let ports = [40_000, port(flow)].map(u16::to_be_bytes).concat();
    let headers = [&[2; 12], &ip[..], &source(flow), &SERVICE, &ports].concat();
    std::array::from_fn(|at| headers.get(at).copied().unwrap_or(0))
}

/// Gives the program an event of each flow, and `result` what it returned. A tracer takes the
/// packet's addresses for the arguments of its tracepoint.
fn feed(image: &Image, frames: &[Frame], mut result: impl FnMut(usize, u32)) {
    let mut buffer = [0; HEADROOM + size_of::<Frame>()];
    for (flow, frame) in frames.iter().enumerate() {
        buffer[HEADROOM..].copy_from_slice(frame);
        helpers::switch_to(flow);
        result(flow, image.run(&mut Packet::new(&mut buffer)));
    }
}

impl Workload {
    /// The program, warmed up, once it has shown that it does its work.
    fn prepare(&self, translation: &limen_audit::Translation, frames: &[Frame]) -> Result<Image> {
        // SAFETY: the verifier has accepted this program, and each of the three takes a `Packet`
        // for its context: two are XDP programs that read only its two pointers, and the tracer
        // reads its second word as a number.
        let mut image = unsafe { Image::new(translation) }?;
        (self.fill_maps)(&mut image)?;
        feed(&image, frames, |_, _| ());
        let mut wrong = 0;
        feed(&image, frames, |flow, result| {
            wrong += usize::from(result != (self.expected)(flow));
        });
        ensure!(wrong == 0, "it gave {wrong} wrong results");
        Ok(image)
    }

    fn measure(&self, own: &Own, report: &mut Report) -> Result<()> {
        let frames: Vec<_> = (0..FLOWS).map(frame).collect();
        let translations = own.timed.get(self.name).context("it was not translated")?;
        let images = translations.iter().map(|it| self.prepare(it, &frames));
        let images = images.collect::<Result<Vec<_>>>()?;
        let times = interleave(ROUNDS, &[0, 1, 2], |&variant| {
            let all = time(|| {
                (0..REPEATS).for_each(|_| feed(&images[variant], &frames, |_, _| ()));
                Ok(())
            });
            Ok(all? / (REPEATS * FLOWS) as f64)
        })?;

        let name = format!("native-{}", self.name);
        for ((variant, _), times) in VARIANTS.iter().zip(&times) {
            report.add(&name, variant, "ns an event", times);
        }
        for (index, (variant, _)) in VARIANTS.iter().enumerate().skip(1) {
            let added = paired(&times[index], &times[0], |defended, plain| defended - plain);
            report.add(
                &name,
                &format!("{variant}-undefended"),
                "ns an event",
                &added,
            );
            let code = translations[index].code.iter();
            let barriers = code.filter(|&&bits| Insn::from_bits(bits).code == BARRIER);
            let (label, count) = (format!("{variant}-barriers"), barriers.count() as f64);
            report.add(&name, &label, "barriers in the code", &[count]);
        }
        report.add_ratio(&name, ("verifence", &times[2]), ("7.3", &times[1]), "ns");
        Ok(())
    }
}

pub fn run(own: &Own) -> Result<Report> {
    ensure!(
        Clock::here()? == Clock::Hardware,
        "barriers cost no time in an emulator: run this outside"
    );
    let mut report = Report::default();
    for workload in &WORKLOADS {
        (workload.measure(own, &mut report)).context(workload.name)?;
    }
    report.note_machine();
    Ok(report)
}
