//! Overheads, from the reports of a kernel with SafeFetch off and one with it on.

use anyhow::{Context, Result};
use serde_json::Value;

use crate::Report;

/// The groups that get a geometric mean.
const SUMMARISED: [&str; 5] = ["latency", "fetching", "bandwidth", "osbench", "application"];

fn results(json: &[u8]) -> Result<Vec<Value>> {
    let report: Value = serde_json::from_slice(json)?;
    Ok(report["results"].as_array().context("no results")?.clone())
}

pub fn compare(off_json: &[u8], on_json: &[u8]) -> Result<Report> {
    let mut report = Report::default();
    report.add_guest(off_json)?;
    report.add_guest(on_json)?;

    let (off, on) = (results(off_json)?, results(on_json)?);
    let median = |result: &Value| result["median"].as_f64().context("no median");
    let mut ratios = Vec::new();
    for base in &off {
        let name = base["name"].as_str().context("no name")?;
        let unit = format!("% more {}", base["unit"].as_str().context("no unit")?);
        for variant in ["on", "twice"] {
            let is_pair = |r: &&Value| r["name"] == name && r["variant"] == variant;
            let Some(result) = on.iter().find(is_pair) else {
                continue;
            };
            let ratio = median(result)? / median(base)?;
            let overhead = [100.0 * (ratio - 1.0)];
            report.add(name, &format!("{variant}-overhead"), &unit, &overhead);
            if variant == "on" {
                ratios.push((name, ratio, unit.clone()));
            }
        }
    }

    for group in SUMMARISED {
        let cases: Vec<_> = ratios.iter().filter(|r| r.0.starts_with(group)).collect();
        let Some((_, worst, unit)) = cases.iter().max_by(|a, b| a.1.total_cmp(&b.1)) else {
            continue;
        };
        let mean = (cases.iter().map(|r| r.1.ln()).sum::<f64>() / cases.len() as f64).exp();
        report.add(group, "geometric-mean", unit, &[100.0 * (mean - 1.0)]);
        report.add(group, "worst", unit, &[100.0 * (worst - 1.0)]);
    }
    report.group_by_name();
    Ok(report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_gets_its_geometric_mean_and_worst_case() {
        let json = |variant, costs: [f64; 2]| {
            let mut report = Report::default();
            report.add("latency/a", variant, "ns", &costs[..1]);
            report.add("latency/b", variant, "ns", &costs[1..]);
            report.to_json().to_string().into_bytes()
        };
        let report = compare(&json("off", [10.0, 50.0]), &json("on", [40.0, 50.0])).unwrap();
        let results = report.to_json()["results"].as_array().unwrap().clone();
        let figure = |name: &str, variant: &str| {
            let is_it = |r: &&Value| r["name"] == name && r["variant"] == variant;
            results.iter().find(is_it).unwrap()["median"]
                .as_f64()
                .unwrap()
        };
        assert_eq!(figure("latency/a", "on-overhead"), 300.0);
        assert_eq!(figure("latency", "worst"), 300.0);
        assert!((figure("latency", "geometric-mean") - 100.0).abs() < 1e-9);
    }
}
