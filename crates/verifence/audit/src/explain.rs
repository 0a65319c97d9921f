//! Tells a refusal by the verifier from a load that could not be checked.

use std::io;

use crate::convert::UNDEFINED_CALL;
use crate::{Load, Verdict};

/// A call of libbpf that failed.
pub struct Failure {
    pub errno: i32,
    pub warnings: Vec<String>,
    /// The verifier's, if it ran.
    pub log: String,
}

/// What the verifier says when the kernel lacks something, or the attach point is no good.
/// These say nothing about the program's safety.
const NOT_A_REFUSAL: &[&str] = &[
    "invalid func ",
    "cannot use helper",
    "without CONFIG_",
    "JIT ",
    "not supported by jit",
    "non-JITed",
    "in kallsyms",
    "attach_btf_id",
    "attach to ",
    "Attach to ",
    "Attaching ",
    "must provide btf_id",
    "The address of function",
    " is not sleepable",
    " is not modifiable",
];

/// libbpf turns what it cannot resolve into a call of one of these helpers, which do not exist.
const POISON: [&str; 3] = ["unknown#195896080", "unknown#2001", "unknown#2002"];

/// libbpf's warnings that only repeat that something failed.
const REDUNDANT: [&str; 8] = [
    "failed to load",
    "BPF program load failed",
    "failed to prepare load attributes",
    "failed to perform CO-RE",
    "Retrying without BTF",
    "BTF is optional",
    "ulimit -l",
    "BEGIN PROG LOAD LOG",
];

fn errno_text(errno: i32) -> String {
    match errno {
        libc::EPERM => "the kernel does not permit it with these capabilities".into(),
        libc::EINVAL => "the kernel does not know its type, attach type or flags".into(),
        524 => "the kernel does not support it".into(),
        _ => io::Error::from_raw_os_error(errno).to_string(),
    }
}

/// Why libbpf failed, in its own last words if it has any.
pub fn cause(failure: &Failure) -> String {
    let relevant = |warning: &&String| !REDUNDANT.iter().any(|text| warning.contains(text));
    let warnings: Vec<_> = failure.warnings.iter().filter(relevant).cloned().collect();
    match &warnings[warnings.len().saturating_sub(2)..] {
        [] => errno_text(failure.errno),
        last => last.join("; "),
    }
}

/// The name in the last warning that starts as `prog 'NAME'` or `map 'NAME'`.
pub fn subject<'a>(failure: &'a Failure, what: &str) -> Option<&'a str> {
    let last = failure.warnings.iter().rev();
    let mut relevant = last.filter(|warning| !warning.contains("ulimit -l"));
    let rest = relevant.next()?.strip_prefix(what)?.strip_prefix(" '")?;
    Some(rest.split_once('\'')?.0)
}

/// Whether the program reached something that libbpf could not resolve.
pub fn is_poisoned(failure: &Failure) -> bool {
    POISON.iter().any(|call| failure.log.contains(call))
}

/// What that was. libbpf writes it into a log that has the failing path.
pub fn unresolved(failure: &Failure) -> Option<&str> {
    let mut lines = failure.log.lines();
    lines.find(|line| line.contains(": <invalid "))?;
    lines.next()
}

/// The index of the undefined symbol that the program reached, if it did.
pub fn undefined(failure: &Failure) -> Option<usize> {
    let (_, rest) = failure.log.rsplit_once("unknown#")?;
    let number: i32 = rest.lines().next()?.parse().ok()?;
    usize::try_from(number.checked_sub(UNDEFINED_CALL)?).ok()
}

/// The last instruction in a log that has the failing path.
pub fn last_instruction(failure: &Failure) -> Option<u32> {
    let mut lines = failure.log.lines().rev();
    lines.find_map(|line| line.split_once(": (")?.0.parse().ok())
}

/// The size of each function's frame, from the log of a load.
pub fn frames(log: &str) -> Vec<u32> {
    let lines = log.lines().filter(|line| line.starts_with("subprog "));
    (lines.filter_map(|line| line.rsplit_once(" stack ")?.1.parse().ok())).collect()
}

fn is_statistic(line: &str) -> bool {
    let starts = ["stack depth ", "processed "];
    starts.iter().any(|start| line.starts_with(start)) || line.contains(" insns_self ")
}

/// What the verifier says on its way to programs that it accepts too, and its lines of source.
fn is_remark(line: &str) -> bool {
    line.starts_with("Validating ")
        || line.starts_with("; ")
        || (line.starts_with("arg#0 reference type(") && line.contains("cannot be determined"))
}

/// Classifies a failed load of one program, from a log without the failing path.
pub fn classify(failure: &Failure) -> Load {
    let lines = failure.log.lines();
    let said: Vec<_> = (lines.clone())
        // Some messages lack their newline.
        .filter_map(|line| line.split("verification time ").next())
        .filter(|line| !line.is_empty() && !is_remark(line) && !is_statistic(line))
        .collect();
    let processed = lines.rev().find_map(|line| {
        let (count, _) = line.strip_prefix("processed ")?.split_once(' ')?;
        count.parse().ok()
    });
    let reason = said[said.len().saturating_sub(3)..].join("; ");
    let unchecked = reason.is_empty()
        || NOT_A_REFUSAL.iter().any(|text| reason.contains(text))
        || [libc::EAGAIN, libc::EINTR].contains(&failure.errno);
    Load {
        verdict: if unchecked {
            Verdict::Error
        } else {
            Verdict::Rejected
        },
        reason: Some(match processed {
            _ if !reason.is_empty() => reason,
            Some(_) => format!(
                "the verifier failed without a reason: {}",
                io::Error::from_raw_os_error(failure.errno)
            ),
            None => cause(failure),
        }),
        processed: processed.unwrap_or(0),
        ..Load::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_has_neither_statistics_nor_remarks() {
        let log = "arg#0 reference type('UNKNOWN ') size cannot be determined: -22\n\
                   expected prog array map for tail callverification time 34 usec\n\
                   stack depth 8\nprocessed 7 insns (limit 1000000)\n";
        let load = classify(&Failure {
            errno: libc::EINVAL,
            warnings: Vec::new(),
            log: log.into(),
        });
        let reason = load.reason.as_deref();
        assert_eq!(reason, Some("expected prog array map for tail call"));
        assert_eq!((load.verdict, load.processed), (Verdict::Rejected, 7));
    }
}
