//! One update of the model: in the VM, and by the same program in the kernel.

use std::hint::black_box;

use anyhow::{Result, ensure};
use limen_sbpf::{Predictor, Vm};

use super::{NATIVE_ROUNDS, compare, each};
use crate::Report;

const UPDATES: u32 = 200;

pub fn run(report: &mut Report) -> Result<()> {
    let model = Predictor::new(Vm::BuiltIn)?;
    for count in [1, 4, 16] {
        let features: Vec<u64> = (1..=count).collect();
        // The answer alternates, so the model is never sure and each update writes.
        let mut yes = false;
        let measure = |variant: &str| {
            let in_kernel = variant == "syscall";
            each(UPDATES, || {
                yes = !yes;
                let learned = if in_kernel {
                    model.update_in_kernel(black_box(&features), yes)?
                } else {
                    model.update(black_box(&features), yes)?
                };
                ensure!(learned, "an update changed nothing");
                Ok(())
            })
        };
        let (name, variants) = (format!("update-{count}"), ["limen", "syscall"]);
        let [vm, kernel] = compare(
            report,
            (&name, "ns an update"),
            NATIVE_ROUNDS,
            variants,
            measure,
        )?;
        report.add_ratio(&name, ("syscall", &kernel), ("limen", &vm), "ns");
    }
    Ok(())
}
