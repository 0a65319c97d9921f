//! The paper's section V-A: the predictor tunes PyPy's JIT, with fresh or with batched updates.
//!
//! `workloads/pypy` has the tuner and the applications. Each run is a new process, so its JIT
//! starts cold. Each variant keeps its model from run to run, as it would in a service.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use crate::Report;
use crate::report::{Samples, interleave};

const PYPY: &str = "pypy3";
const TUNER: &str = include_str!("../../workloads/pypy/tune.py");
const SITES: &str = include_str!("../../workloads/pypy/sites.py");

/// Each workload has as many requests as the paper gives to its own of that kind.
const WORKLOADS: [(&str, u32); 4] = [
    ("api", 1900),
    ("blog", 1700),
    ("gateway", 2800),
    ("cms", 1700),
];
/// Each variant takes each place in a round once.
pub const ROUNDS: usize = VARIANTS.len();
/// Beside SBPF's other experiments, so that all of them end within four minutes.
pub const FEWER_ROUNDS: usize = 4;

/// Each variant's name, and its tuning as `tune.py` takes it. The last shows what a setting gains
/// without a model.
const VARIANTS: [(&str, &str); 6] = [
    ("untuned", "fixed:0"),
    ("fresh", "net:1"),
    ("batched", "net:32"),
    ("fresh-gross", "gross:1"),
    ("batched-gross", "gross:32"),
    ("eager", "fixed:1"),
];
/// Indices into [`VARIANTS`]: each against no tuning, and then the paper's comparison.
const RATIOS: [(usize, usize); 7] = [(1, 0), (2, 0), (3, 0), (4, 0), (5, 0), (1, 2), (3, 4)];

type Times = [Samples; VARIANTS.len()];

/// What `tune.py` prints.
#[derive(Deserialize)]
struct Outcome {
    ns: f64,
    level: f64,
    checksum: u32,
}

/// The scripts and the models, and the library that the scripts call.
struct Bench {
    dir: TempDir,
    library: PathBuf,
}

impl Bench {
    fn new(limen: &Path) -> Result<Self> {
        let dir = tempfile::tempdir()?;
        fs::write(dir.path().join("tune.py"), TUNER)?;
        fs::write(dir.path().join("sites.py"), SITES)?;
        // Once it is installed, the dynamic loader finds it by its name.
        let built = limen.with_file_name("liblimen.so");
        let library = if built.exists() {
            built
        } else {
            "liblimen.so".into()
        };
        Ok(Self { dir, library })
    }

    fn serve(&self, (workload, requests): (&str, u32), variant: usize) -> Result<Outcome> {
        let (name, tuning) = VARIANTS[variant];
        let output = Command::new(PYPY)
            .arg("tune.py")
            .arg(&self.library)
            .args([&format!("{workload}-{name}.model"), workload, tuning])
            .arg(requests.to_string())
            .env("PYTHONHASHSEED", "0")
            .current_dir(&self.dir)
            .stderr(Stdio::inherit())
            .output()?;
        ensure!(
            output.status.success(),
            "{workload} failed as {name} ({})",
            output.status
        );
        Ok(serde_json::from_slice(&output.stdout)?)
    }

    fn measure(&self, report: &mut Report, workload: (&str, u32), rounds: usize) -> Result<Times> {
        let name = format!("pypy-{}", workload.0);
        let (mut checksum, mut levels) = (None, Times::default());
        let times = interleave(rounds, &std::array::from_fn(|index| index), |&variant| {
            let outcome = self.serve(workload, variant)?;
            let agrees = *checksum.get_or_insert(outcome.checksum) == outcome.checksum;
            ensure!(agrees, "the variants of {name} disagree");
            levels[variant].push(outcome.level);
            Ok(outcome.ns / 1e6)
        })?;
        add(report, &name, &times);
        for ((variant, tuning), levels) in VARIANTS.iter().zip(&levels) {
            if !tuning.starts_with("fixed") {
                report.add(&format!("{name}-level"), variant, "mean level", levels);
            }
        }
        Ok(times)
    }
}

fn add(report: &mut Report, name: &str, times: &Times) {
    for ((variant, _), times) in VARIANTS.iter().zip(times) {
        report.add(name, variant, "ms", times);
    }
    let side = |index: usize| (VARIANTS[index].0, &times[index][..]);
    for (of, to) in RATIOS {
        report.add_ratio(name, side(of), side(to), "ms");
    }
}

/// PyPy's version, or why there is none.
pub fn version() -> Result<String> {
    let output = Command::new(PYPY).arg("--version").output();
    let output = output
        .with_context(|| format!("cannot run {PYPY}, which `scripts/setup.sh bench` installs"))?;
    let words = String::from_utf8_lossy(&output.stdout);
    Ok(words.split_whitespace().collect::<Vec<_>>().join(" "))
}

pub fn run(report: &mut Report, limen: &Path, rounds: usize) -> Result<()> {
    report.note("pypy", version()?);
    let bench = Bench::new(limen)?;
    let mut all = Vec::new();
    for workload in WORKLOADS {
        eprintln!("bench: tuning PyPy for {}", workload.0);
        all.push(bench.measure(report, workload, rounds)?);
    }
    let mean = |variant: usize, round: usize| {
        let product: f64 = all.iter().map(|times| times[variant][round]).product();
        product.powf(1.0 / all.len() as f64)
    };
    let means =
        std::array::from_fn(|variant| (0..rounds).map(|round| mean(variant, round)).collect());
    add(report, "pypy-geometric-mean", &means);
    Ok(())
}
