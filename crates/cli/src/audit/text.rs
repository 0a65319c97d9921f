//! An audit's report, for people.

use limen_audit::{
    Barrier, Change, Defences, Kind, Line, Load, Object, Program, Report, Source, Verdict,
};

use crate::report::escaped;

/// The text so far. Lines hold names and source from objects, so each is escaped whole.
#[derive(Default)]
struct Text(String);

impl Text {
    fn line(&mut self, line: impl AsRef<str>) {
        self.0 += &escaped(line.as_ref().trim_end().replace('\t', " ").as_bytes());
        self.0.push('\n');
    }

    fn row(&mut self, width: usize, cells: [&str; 8]) {
        let [name, off, on, size, branch, bypass, cost_off, cost_on] = cells;
        self.line(format!(
            "  {name:width$}  {off:10}  {on:8}  {size:>6}  {branch:>6}  {bypass:>6}  {cost_off:>8}  {cost_on:>8}"
        ));
    }

    fn barrier(&mut self, barrier: &Barrier) {
        let kind = kind(barrier);
        let place = match barrier.instruction {
            Some(index) => format!("insn {index}"),
            None => format!("translated insn {}", barrier.position),
        };
        self.line(format!(
            "      {kind} at {place}: {}",
            barrier.explanation()
        ));
        self.source(barrier.source.as_ref());
    }

    fn source(&mut self, source: Option<&Source>) {
        if let Some(source) = source {
            self.line(format!("        {}", located(source)));
        }
    }

    fn listing(&mut self, lines: Vec<Line>) {
        for line in lines {
            self.line(match line {
                Line::Source(source) => format!("      ; {}", located(source)),
                Line::Instruction(at, text) => format!("      {at:6}: {text}"),
                Line::Barrier(barrier) => format!(
                    "      {:6}: BARRIER ({}, {}): {}",
                    barrier.position,
                    kind(barrier),
                    barrier.reason,
                    barrier.explanation()
                ),
            });
        }
    }

    fn program(&mut self, width: usize, program: &Program, brief: bool) {
        let (off, on) = (&program.undefended, &program.defended);
        let shown = |known: bool, count: u64| if known { count.to_string() } else { "-".into() };
        let count = |count| shown(on.verdict == Verdict::Ok, count);
        let cost = |load: &Load| shown(load.verdict != Verdict::Error, load.processed);
        let cells = [
            &program.name,
            &off.verdict.to_string(),
            &on.verdict.to_string(),
            &count(on.instructions),
            &count(on.count(Kind::Branch)),
            &count(on.count(Kind::StoreBypass)),
            &cost(off),
            &cost(on),
        ];
        self.row(width, cells.map(String::as_str));
        let reasons = if off.reason == on.reason {
            vec![("both", on)]
        } else {
            vec![("undefended", off), ("defended", on)]
        };
        for (way, load) in reasons {
            if let Some(reason) = &load.reason {
                self.line(format!("      {way}: {reason}"));
                self.source(load.source.as_ref());
            }
        }
        if let Some(translation) = &on.translation {
            self.listing(translation.listing(&on.barriers));
        } else if !brief {
            on.barriers.iter().for_each(|barrier| self.barrier(barrier));
        }
    }

    fn object(&mut self, object: &Object, brief: bool) {
        if let (Some(cause), []) = (&object.error, object.programs.as_slice()) {
            return self.line(format!("{}: error: {cause}", object.label()));
        }
        self.line(format!(
            "{}: undefended {}, defended {}, {} in {}",
            object.label(),
            object.undefended,
            object.defended,
            counted(object.barriers, "barrier"),
            counted(object.instructions, "instruction"),
        ));
        for assumption in &object.assumed {
            self.line(format!("  assumed: {assumption}"));
        }
        let widths = object.programs.iter().map(|p| p.name.chars().count());
        let width = widths.max().unwrap_or(0).clamp("program".len(), 48);
        let heads = [
            "program",
            "undefended",
            "defended",
            "insns",
            "branch",
            "bypass",
            "cost off",
            "cost on",
        ];
        self.row(width, heads);
        for program in &object.programs {
            self.program(width, program, brief);
        }
    }

    fn changes(&mut self, changes: &[Change]) {
        let regressions = changes.iter().filter(|change| change.regression).count();
        self.line(format!(
            "Since the earlier report: {}, {}",
            counted(changes.len() as u64, "change"),
            counted(regressions as u64, "regression"),
        ));
        for change in changes {
            let program = change.program.as_ref().map(|name| format!(" {name}"));
            self.line(format!(
                "  {}{}: {} {} -> {}{}",
                change.object,
                program.unwrap_or_default(),
                change.what,
                change.before,
                change.after,
                if change.regression {
                    "  REGRESSION"
                } else {
                    ""
                },
            ));
        }
    }
}

fn kind(barrier: &Barrier) -> &'static str {
    match barrier.kind {
        Kind::Branch => "branch",
        Kind::StoreBypass => "bypass",
        Kind::Unknown => "barrier",
    }
}

fn located(source: &Source) -> String {
    let file = source.file.rsplit('/').next().unwrap_or_default();
    format!("{file}:{}: {}", source.line, source.text)
}

fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// Whether a loader with these capabilities is one that does not get VeriFence by default.
fn lacks_bpf(caps: &str) -> bool {
    !caps
        .split(',')
        .any(|cap| cap == "bpf" || cap == "sys_admin")
}

pub fn render(report: &Report, changes: Option<&[Change]>, brief: bool) -> String {
    let mut text = Text::default();
    for object in &report.objects {
        text.object(object, brief);
        text.line("");
    }
    let count = |verdict| (report.objects.iter().filter(|o| o.verdict() == verdict)).count();
    let mut summary = format!(
        "{}: {} ok, {} rejected, {} not checked.",
        counted(report.objects.len() as u64, "object"),
        count(Verdict::Ok),
        count(Verdict::Rejected),
        count(Verdict::Error),
    );
    if !report.kernel.is_empty() {
        let place = if report.guest { " in a guest" } else { "" };
        let defences = match report.defences {
            Defences::VeriFence if report.caps.as_deref().is_some_and(lacks_bpf) => {
                "plain 7.3's defences unless kernel.bpf_verifence is 2"
            }
            Defences::VeriFence => "VeriFence",
            Defences::Classic => "plain 7.3's defences",
        };
        summary += &format!(" Linux {}{place}, with {defences}.", report.kernel);
    }
    if let Some(caps) = &report.caps {
        summary += &format!(" Capabilities: {caps}.");
    }
    text.line(summary);
    if let Some(changes) = changes {
        text.changes(changes);
    }
    text.0
}
