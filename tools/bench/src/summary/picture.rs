//! The everyday jobs as one picture, for the README.

use std::fmt::{self, Write as _};

use super::escaped;
use crate::Report;

/// Each job's name in `--json`, and its label.
const JOBS: [(&str, &str); 9] = [
    ("build", "make -j2"),
    ("git", "git status, checkout, grep"),
    ("unpack", "Unpack and remove a tree"),
    ("search", "find and grep -r"),
    ("python", "Start Python"),
    ("shell", "Many short pipelines"),
    ("pipeline", "One long pipeline"),
    ("sqlite", "SQLite transactions"),
    ("everyday-geomean", "Geometric mean"),
];

/// Each sandbox's name in `--json`, its label and its colour. They differ in lightness too.
const SANDBOXES: [(&str, &str, &str); 4] = [
    ("bubblewrap", "bubblewrap", "#bbbbbb"),
    ("limen", "Limen", "#005a9c"),
    ("sandlock", "sandlock", "#e69f00"),
    ("gvisor", "gVisor", "#7a6f66"),
];

/// Each panel's ending of a job's name, its title, and its left edge.
const PANELS: [(&str, &str, f64); 2] = [
    ("", "Time on the clock", 190.0),
    ("-cpu", "CPU time", 520.0),
];

const WIDTH: usize = 850;
const LONGEST_BAR: f64 = 260.0;
const TOP: usize = 92;
const LINE: usize = 11;
const ROW: usize = SANDBOXES.len() * LINE + 8;
const BOTTOM: usize = TOP + JOBS.len() * ROW;

fn ratio(report: &Report, job: &str, ending: &str, sandbox: &str) -> Option<f64> {
    let (ratio, _) = report.median(&format!("{job}{ending}"), &format!("{sandbox}/native"))?;
    (ratio.is_finite() && ratio > 0.0).then_some(ratio)
}

/// A logarithmic axis, between two powers of two that have 1 and every ratio between them.
struct Axis {
    least: f64,
    most: f64,
}

impl Axis {
    /// `None` if no job was measured.
    fn of(report: &Report) -> Option<Self> {
        let mut powers = Vec::new();
        for (job, _) in JOBS {
            for (ending, ..) in PANELS {
                let ratios = SANDBOXES
                    .iter()
                    .filter_map(|it| ratio(report, job, ending, it.0));
                powers.extend(ratios.map(f64::log2));
            }
        }
        (!powers.is_empty()).then(|| Self {
            least: powers.iter().copied().fold(0.0, f64::min).floor(),
            most: powers.iter().copied().fold(1.0, f64::max).ceil(),
        })
    }

    fn offset(&self, ratio: f64) -> f64 {
        (ratio.log2() - self.least) / (self.most - self.least) * LONGEST_BAR
    }

    fn marks(&self) -> impl Iterator<Item = f64> {
        let powers = std::iter::successors(Some(self.least), |it| Some(it + 1.0));
        powers.take_while(|&it| it <= self.most).map(f64::exp2)
    }
}

fn grid(svg: &mut String, axis: &Axis, left: f64) -> fmt::Result {
    for mark in axis.marks() {
        let x = left + axis.offset(mark);
        let colour = if mark == 1.0 { "black" } else { "#e4e4e4" };
        writeln!(
            svg,
            r#"<path d="M{x:.1} {}V{BOTTOM}" stroke="{colour}"/><text x="{x:.1}" y="{}" text-anchor="middle">{mark}</text>"#,
            TOP - 4,
            BOTTOM + 14
        )?;
    }
    Ok(())
}

/// A bar starts at 1, which is the time without a sandbox.
fn bars(svg: &mut String, report: &Report, axis: &Axis, ending: &str, left: f64) -> fmt::Result {
    let one = left + axis.offset(1.0);
    for (row, (job, _)) in JOBS.iter().enumerate() {
        for (line, (sandbox, _, colour)) in SANDBOXES.iter().enumerate() {
            let ratio = ratio(report, job, ending, sandbox);
            let end = left + axis.offset(ratio.unwrap_or(1.0));
            let text = ratio.map_or("not measured".into(), |it| format!("{it:.2}"));
            let y = TOP + row * ROW + line * LINE;
            writeln!(
                svg,
                r#"<rect x="{:.1}" y="{y}" width="{:.1}" height="{}" fill="{colour}"/><text x="{:.1}" y="{}" font-size="10">{text}</text>"#,
                one.min(end),
                (end - one).abs(),
                LINE - 1,
                one.max(end) + 4.0,
                y + LINE - 2
            )?;
        }
    }
    Ok(())
}

fn draw(svg: &mut String, report: &Report, axis: &Axis) -> fmt::Result {
    let height = BOTTOM + 46;
    writeln!(
        svg,
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="22" font-size="15" font-weight="bold">Everyday jobs in a sandbox, over their time without one (less is better)</text>"#
    )?;
    for ((_, label, colour), x) in SANDBOXES.iter().zip((10..).step_by(110)) {
        writeln!(
            svg,
            r#"<rect x="{x}" y="36" width="12" height="12" fill="{colour}"/><text x="{}" y="46">{label}</text>"#,
            x + 17
        )?;
    }
    for (row, (_, label)) in JOBS.iter().enumerate() {
        let y = TOP + row * ROW + ROW / 2;
        writeln!(svg, r#"<text x="10" y="{y}">{label}</text>"#)?;
    }
    for (ending, title, left) in PANELS {
        writeln!(
            svg,
            r#"<text x="{left}" y="76" font-weight="bold">{title}</text>"#
        )?;
        grid(svg, axis, left)?;
        bars(svg, report, axis, ending, left)?;
    }
    let [cpu, cpus, kernel] = ["cpu", "cpus", "kernel"].map(|it| escaped(&report.fact(it)));
    writeln!(
        svg,
        r#"<text x="10" y="{}" font-size="10">Time on hardware, start-up included; medians of paired rounds, on a logarithmic axis. {cpu}, {cpus} CPUs, Linux {kernel}.</text>
</svg>"#,
        height - 10
    )
}

/// The picture in SVG, unless the report has none of the everyday jobs.
pub fn everyday(report: &Report) -> Option<String> {
    let mut svg = String::new();
    draw(&mut svg, report, &Axis::of(report)?).ok()?;
    Some(svg)
}
