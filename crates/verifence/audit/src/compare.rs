//! What has changed since an earlier audit.

use std::collections::HashMap;
use std::path::Path;

use serde::Serialize;

use crate::{Object, Program, Report, Verdict};

/// One difference between two audits.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Change {
    /// The object's [label](Object::label).
    pub object: String,
    /// Absent if the change is to the object as a whole.
    pub program: Option<String>,
    /// `presence`, `undefended`, `defended`, `barriers`, `instructions` or `processed`.
    pub what: &'static str,
    /// In the earlier audit.
    pub before: String,
    /// In this one.
    pub after: String,
    /// A verdict that is no longer ok, more barriers, or a new program that is not ok.
    pub regression: bool,
}

/// What changed, before, after, and whether that is a regression.
type Difference = (&'static str, String, String, bool);

fn presence(new: bool, regression: bool) -> Difference {
    let (before, after) = if new {
        ("absent", "present")
    } else {
        ("present", "absent")
    };
    ("presence", before.into(), after.into(), regression)
}

fn verdict(what: &'static str, before: Verdict, after: Verdict) -> Option<Difference> {
    let (old, new) = (before.to_string(), after.to_string());
    (before != after).then_some((what, old, new, after != Verdict::Ok))
}

fn program(before: Option<&Program>, after: &Program) -> Vec<Difference> {
    let Some(before) = before else {
        let worst = after.undefended.verdict.max(after.defended.verdict);
        return vec![presence(true, worst != Verdict::Ok)];
    };
    let (old, new) = (&before.defended, &after.defended);
    let mut found = Vec::new();
    found.extend(verdict(
        "undefended",
        before.undefended.verdict,
        after.undefended.verdict,
    ));
    found.extend(verdict("defended", old.verdict, new.verdict));
    if old.verdict == Verdict::Ok && new.verdict == Verdict::Ok {
        let counts = [
            (
                "barriers",
                old.barriers.len() as u64,
                new.barriers.len() as u64,
            ),
            ("instructions", old.instructions, new.instructions),
            ("processed", old.processed, new.processed),
        ];
        for (what, old, new) in counts.into_iter().filter(|(_, old, new)| old != new) {
            let regression = what == "barriers" && new > old;
            found.push((what, old.to_string(), new.to_string(), regression));
        }
    }
    found
}

fn object<'a>(before: &'a Object, after: &'a Object) -> Vec<(Option<&'a str>, Difference)> {
    if after.programs.is_empty() {
        let change = verdict("defended", before.defended, after.defended);
        return change.into_iter().map(|change| (None, change)).collect();
    }
    let mut earlier: HashMap<_, _> = before.programs.iter().map(|p| (&p.name, p)).collect();
    let mut found = Vec::new();
    for now in &after.programs {
        let changes = program(earlier.remove(&now.name), now).into_iter();
        found.extend(changes.map(|change| (Some(now.name.as_str()), change)));
    }
    let gone = (before.programs.iter()).filter(|old| earlier.contains_key(&old.name));
    found.extend(gone.map(|old| (Some(old.name.as_str()), presence(false, false))));
    found
}

/// For each object of `after`, the index of its earlier self. Paths are matched first, and then
/// file names, so that a build in another folder can be compared.
fn pair(before: &Report, after: &Report) -> Vec<Option<usize>> {
    let mut pairs = vec![None; after.objects.len()];
    let mut taken = vec![false; before.objects.len()];
    for by_path in [true, false] {
        let key = |object: &Object| {
            let path = Path::new(&object.file);
            let name = path.file_name().filter(|_| !by_path);
            (name.map_or(path, Path::new).to_owned(), object.name.clone())
        };
        let mut free = HashMap::<_, Vec<_>>::new();
        for index in (0..taken.len()).rev().filter(|&index| !taken[index]) {
            free.entry(key(&before.objects[index]))
                .or_default()
                .push(index);
        }
        for (pair, object) in pairs.iter_mut().zip(&after.objects) {
            if pair.is_none() {
                *pair = free.get_mut(&key(object)).and_then(Vec::pop);
                pair.inspect(|&index| taken[index] = true);
            }
        }
    }
    pairs
}

/// The differences, in the order of `after`, and then the objects that are gone.
pub fn compare(before: &Report, after: &Report) -> Vec<Change> {
    let mut changes = Vec::new();
    let mut add = |object: &Object, program: Option<&str>, difference: Difference| {
        let (what, before, after, regression) = difference;
        changes.push(Change {
            object: object.label(),
            program: program.map(Into::into),
            what,
            before,
            after,
            regression,
        });
    };
    let mut gone: Vec<_> = before.objects.iter().map(Some).collect();
    for (now, earlier) in after.objects.iter().zip(pair(before, after)) {
        match earlier.and_then(|index| gone[index].take()) {
            Some(earlier) => {
                for (program, difference) in object(earlier, now) {
                    add(now, program, difference);
                }
            }
            None => add(now, None, presence(true, now.verdict() != Verdict::Ok)),
        }
    }
    for object in gone.into_iter().flatten() {
        add(object, None, presence(false, false));
    }
    changes
}
