//! One page with plots, from the files that `limen bench PART --json` wrote.

mod charts;
mod picture;

use std::collections::BTreeMap;
use std::fmt::{self, Write as _};
use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, ensure};

use crate::Report;
use charts::{CHARTS, Chart, Row};

const HEAD: &str = r#"<!DOCTYPE html>
<html lang="en"><meta charset="utf-8"><title>Limen's figures</title>
<style>
body { font: 15px/1.4 sans-serif; max-width: 58em; margin: 2em auto; padding: 0 1em }
th { text-align: left; vertical-align: top; padding-right: 1em } pre { overflow-x: auto }
</style>
<h1>Limen's figures</h1>
<p>Figures of different kinds cannot be compared. Guest instructions are counted by an emulator, and leave out
what a crossing, a barrier or a cache miss costs in cycles.</p>
"#;

/// Whose figure a bar is, and its colour. They differ in lightness too.
const SOURCES: [(&str, &str); 3] = [
    ("paper", "#bbbbbb"),
    ("Limen", "#005a9c"),
    ("peer", "#e69f00"),
];
const LINE: usize = 20;
const LONGEST_BAR: f64 = 440.0;

fn escaped(text: &str) -> String {
    text.replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
}

/// What a figure is, going by its unit.
fn kind(unit: &str) -> &'static str {
    let is_time = |word| ["ns", "ms", "requests/s", "MB/s"].contains(&word);
    if unit.contains("modelled") {
        "A model of time on hardware"
    } else if unit.contains("guest instructions") {
        "Guest instructions"
    } else if unit.split(' ').any(is_time) {
        "Time on hardware"
    } else {
        "A count"
    }
}

/// A row's figure for `variant`, and its kind.
fn figure(report: Option<&Report>, row: &Row, variant: &str) -> Option<(f64, &'static str)> {
    let median = |variant| report?.median(row.name, variant);
    let (value, unit) = match variant.split_once(" over ") {
        Some((of, to)) => median(of)
            .zip(median(to))
            .map(|(of, to)| (of.0 / to.0, of.1))?,
        None => median(variant)?,
    };
    value.is_finite().then(|| (value, kind(unit)))
}

/// The row's bars: an index into [`SOURCES`], and the value unless it was not measured.
fn bars(report: Option<&Report>, row: &Row) -> Vec<(usize, Option<f64>)> {
    let measured = [(1, row.ours), (2, row.peer)].into_iter();
    let measured = measured.filter(|(_, variant)| !variant.is_empty());
    let measured =
        measured.map(|(whose, variant)| (whose, figure(report, row, variant).map(|it| it.0)));
    let paper = row.paper.map(|value| (0, Some(value)));
    paper.into_iter().chain(measured).collect()
}

fn plot(page: &mut String, chart: &Chart, report: Option<&Report>) -> fmt::Result {
    let rows: Vec<_> = chart.rows.iter().map(|row| bars(report, row)).collect();
    let values = rows.iter().flatten().filter_map(|bar| bar.1);
    let largest = values.fold(f64::MIN_POSITIVE, f64::max);
    let height: usize = rows.iter().map(|bars| bars.len() * LINE + LINE / 2).sum();
    let size = format!(r#"width="820" height="{height}" font-family="sans-serif" font-size="13""#);
    writeln!(page, r#"<svg xmlns="http://www.w3.org/2000/svg" {size}>"#)?;
    let mut top = 0;
    for (row, bars) in chart.rows.iter().zip(rows) {
        writeln!(page, r#"<text y="{}">{}</text>"#, top + 13, row.label)?;
        for (whose, value) in bars {
            let ((whose, colour), y) = (SOURCES[whose], top + 13);
            let width = value.unwrap_or(0.0).max(0.0) / largest * LONGEST_BAR;
            let text = match value {
                Some(value @ 20.0..) => format!("{value:.0}"),
                Some(value @ 0.001..0.1) => format!("{value:.3}"),
                Some(value) => format!("{value:.2}"),
                None => "not measured".into(),
            };
            writeln!(
                page,
                r#"<text x="215" y="{y}">{whose}</text><rect x="265" y="{top}" width="{width:.1}" height="17" fill="{colour}"/><text x="{:.1}" y="{y}">{text}</text>"#,
                width + 270.0
            )?;
            top += LINE;
        }
        top += LINE / 2;
    }
    writeln!(page, "</svg>")
}

fn section(page: &mut String, chart: &Chart, report: Option<&Report>) -> fmt::Result {
    writeln!(page, "<h2>{}</h2>\n<p>{}.</p>", chart.title, chart.measure)?;
    plot(page, chart, report)?;
    let ours = chart
        .rows
        .iter()
        .find_map(|row| figure(report, row, row.ours));
    let command = format!("<code>limen bench {}</code>", chart.part);
    let facts = [
        ("Kind", ours.map_or("Not measured", |(_, kind)| kind)),
        ("Paper", chart.paper),
        ("Peer", chart.peer),
        ("Method", chart.method),
        ("Command", command.as_str()),
    ];
    writeln!(page, "<table>")?;
    for (name, text) in facts.iter().filter(|(_, text)| !text.is_empty()) {
        writeln!(page, "<tr><th>{name}<td>{text}")?;
    }
    writeln!(page, "</table>")
}

/// The everyday jobs of `libos.json` in `dir`, as a picture in SVG.
pub fn picture(dir: &Path) -> Result<String> {
    let file = dir.join("libos.json");
    let report = fs::read(&file)
        .map_err(Into::into)
        .and_then(|json| Report::from_json(&json))
        .with_context(|| format!("cannot read {file:?}"))?;
    picture::everyday(&report).with_context(|| {
        format!(
            "{file:?} has no everyday job: write it with `limen bench libos --only everyday --json`"
        )
    })
}

/// The page, in HTML that needs no other file, for the `PART.json` files in `dir`.
pub fn page(dir: &Path) -> Result<String> {
    let mut reports = BTreeMap::new();
    for Chart { part, .. } in CHARTS {
        let file = dir.join(part).with_extension("json");
        let report = match fs::read(&file) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            json => json
                .map_err(Into::into)
                .and_then(|json| Report::from_json(&json)),
        };
        reports.insert(
            *part,
            report.with_context(|| format!("cannot read {file:?}"))?,
        );
    }
    ensure!(
        !reports.is_empty(),
        "{dir:?} has no results: write them there with `limen bench PART --json >PART.json`"
    );
    let mut page = String::from(HEAD);
    page.extend(reports.get("libos").and_then(picture::everyday));
    for chart in CHARTS {
        section(&mut page, chart, reports.get(chart.part))?;
    }
    writeln!(page, "<h2>All figures, and their machines</h2>")?;
    for (part, report) in reports {
        let table = escaped(&report.to_string());
        writeln!(
            page,
            "<details><summary>{part}</summary><pre>{table}</pre></details>"
        )?;
    }
    Ok(page)
}
