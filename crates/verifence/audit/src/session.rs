//! One object on its way through the passes. Programs go by their index in it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::slice;

use anyhow::{Context, Result, anyhow};
use libbpf_rs::ProgramType;
use limen_bpf::Insn;

use crate::bpf::{self, LOG_PATH, LOG_STATS, Object};
use crate::convert::{Converted, TEXT_PROGRAMS};
use crate::isolate::isolate;
use crate::kernel::{self, Sysctls};
use crate::sections::{self, CANDIDATES, Definition};
use crate::wire::{Findings, Request};
use crate::{Caps, Defences, Load, Source, Verdict, barriers, defaults, explain, unverified};

/// A refusal after more instructions than these gets no line, as logging them all takes too long.
const LONGEST_LOGGED: u64 = 250_000;

fn heartbeat() {
    // If the driver is gone, the reply will fail too.
    let _ = io::stdout().write_all(b"\n");
}

/// One way to load programs, and what came of it for each.
pub struct Pass {
    pub defences: Option<Defences>,
    pub keeps_code: bool,
    pub loads: Vec<Option<Load>>,
}

impl Pass {
    pub fn new(defences: Option<Defences>, programs: usize) -> Self {
        Self {
            defences,
            keeps_code: false,
            loads: vec![None; programs],
        }
    }

    fn fail(&mut self, programs: &[usize], cause: &anyhow::Error) {
        for &index in programs {
            self.loads[index].get_or_insert_with(|| Load::error(cause));
        }
    }
}

/// How a program gets its type.
#[derive(Clone, PartialEq)]
enum Typing {
    ByLibbpf,
    /// By the name of a section, and for this reason, unless it is its own.
    Named(String, Option<&'static str>),
    Unknown,
}

pub struct Session<'a> {
    request: &'a Request,
    converted: &'a Converted,
    pub names: Vec<String>,
    pub sections: Vec<String>,
    types: Vec<Typing>,
    /// The programs that have failed in some pass, and would spoil a load of several.
    failing: Vec<bool>,
    /// Whether only verdicts matter, as while types are tried.
    trial: bool,
    /// The variables whose defaults keep the verifier from some code.
    deciding: BTreeSet<String>,
    findings: Findings,
}

/// Maps that the kernel would not make, each with the cause.
type LeftOut = Vec<(String, String)>;

fn choose(object: &mut Object, programs: &[usize]) {
    for (index, mut program) in object.programs_mut().enumerate() {
        program.set_autoload(programs.binary_search(&index).is_ok());
    }
}

impl<'a> Session<'a> {
    /// # Safety
    ///
    /// This process has one thread while the session lives, as it forks for each load.
    pub unsafe fn new(request: &'a Request, converted: &'a Converted) -> Result<Self> {
        let mut session = Self {
            request,
            converted,
            names: Vec::new(),
            sections: Vec::new(),
            types: Vec::new(),
            failing: Vec::new(),
            trial: false,
            deciding: BTreeSet::new(),
            findings: Findings::default(),
        };
        let (object, findings) = session.open()?;
        session.findings = findings;
        let text = |name: &OsStr| name.to_string_lossy().into_owned();
        for program in object.programs() {
            let section = text(program.section()).replace(TEXT_PROGRAMS, ".text");
            let mut given = request
                .options
                .types
                .iter()
                .filter(|it| it.section == section);
            session.findings.typed.extend(given.clone().cloned());
            session.types.push(match given.next_back() {
                Some(given) => Typing::Named(given.kind.clone(), Some("by --type")),
                None if !matches!(program.prog_type(), ProgramType::Unspec) => Typing::ByLibbpf,
                None if Definition::named(&section).is_some() => {
                    Typing::Named(section.clone(), None)
                }
                None => sections::infer(object.btf().as_ref(), &program)
                    .map_or(Typing::Unknown, |(kind, why)| {
                        Typing::Named(kind.into(), Some(why))
                    }),
            });
            session.names.push(text(program.name()));
            session.sections.push(section);
            session.failing.push(false);
        }
        Ok(session)
    }

    /// Opens the object with its variables set and its maps made possible.
    fn open(&self) -> Result<(Object<'a>, Findings)> {
        let mut object = Object::open(&self.converted.bytes)?;
        let mut findings = Findings::default();
        for setting in &self.request.set {
            if (setting.apply(&mut object)).with_context(|| format!("cannot set {setting}"))? {
                findings.applied.push(setting.clone());
            }
        }
        findings.assumed = [
            self.converted.assumed.clone(),
            defaults::apply(&mut object)?,
        ]
        .concat();
        Ok((object, findings))
    }

    /// Gives each program without a type the first with which it loads. If there is none, it gets
    /// the one with which the verifier got furthest.
    pub fn try_types(&mut self, programs: &[usize], caps: Caps) {
        let mut left = programs.to_vec();
        left.retain(|&index| self.types[index] == Typing::Unknown);
        let mut best = BTreeMap::new();
        self.trial = true;
        for kind in CANDIDATES {
            if left.is_empty() {
                break;
            }
            let typing = |why| Typing::Named(kind.into(), Some(why));
            for &index in &left {
                self.types[index] = typing("as the first that loads");
            }
            let mut pass = Pass::new(None, self.names.len());
            self.run(&left, caps, slice::from_mut(&mut pass));
            left.retain(|&index| {
                let load = pass.loads[index].take().unwrap_or_default();
                self.failing[index] = load.verdict != Verdict::Ok;
                if best
                    .get(&index)
                    .is_none_or(|&(most, _)| load.processed > most)
                {
                    let why = "as the verifier gets furthest so, though none that was tried loads";
                    best.insert(index, (load.processed, typing(why)));
                }
                self.failing[index]
            });
        }
        self.trial = false;
        for (index, (_, typing)) in best.into_iter().filter(|(index, _)| left.contains(index)) {
            self.types[index] = typing;
        }
    }

    /// All but the programs.
    pub fn findings(&mut self) -> Findings {
        let mut findings = std::mem::take(&mut self.findings);
        let mut by_type = BTreeMap::<_, Vec<&str>>::new();
        for (name, typing) in self.names.iter().zip(&self.types) {
            if let Typing::Named(kind, Some(why)) = typing {
                by_type.entry((kind, why)).or_default().push(name);
            }
        }
        for ((kind, why), names) in by_type {
            findings.assumed.push(match names[..] {
                [name] => format!("program {name} is of type {kind}, {why}"),
                _ => format!(
                    "these programs are each of type {kind}, {why}: {}",
                    names.join(", ")
                ),
            });
        }
        findings.assumed.extend(self.deciding.iter().map(|name| {
            format!("{name} keeps its default, which leaves code unverified: see --set")
        }));
        findings
    }

    fn note_unverified(&mut self, object: &Object, programs: &[usize]) {
        let variables = object.constants();
        if variables.is_empty() || self.trial {
            return;
        }
        let all = object.programs().enumerate();
        for (_, program) in all.filter(|(index, _)| programs.contains(index)) {
            let code = program.insns().iter();
            let code = code.map(|i| Insn::new(i.code, i.dst_reg(), i.src_reg(), i.off, i.imm));
            for index in unverified::deciding(&code.collect::<Vec<_>>(), &variables) {
                let name = &variables[index].name;
                if self.request.set.iter().all(|set| set.variable() != name) {
                    self.deciding.insert(name.clone());
                }
            }
        }
    }

    /// Opens the object for a load of `group`. Takes out of that, and gives with the cause, each
    /// program whose type this kernel cannot give it.
    fn open_for(
        &self,
        group: &mut Vec<usize>,
        left_out: &LeftOut,
    ) -> Result<(Object<'a>, Vec<(usize, anyhow::Error)>)> {
        let (mut object, mut failed) = (self.open()?.0, Vec::new());
        for (index, mut program) in object.programs_mut().enumerate() {
            let (Typing::Named(name, _), Ok(at)) =
                (&self.types[index], group.binary_search(&index))
            else {
                continue;
            };
            let definition =
                Definition::named(name).with_context(|| format!("{name} is no type"))?;
            if let Err(cause) = definition.apply(&mut program) {
                failed.push((group.remove(at), cause));
            }
        }
        choose(&mut object, group);
        for mut map in object.maps_mut() {
            if left_out.iter().any(|(name, _)| map.name() == name.as_str()) {
                map.set_autocreate(false)?;
            }
        }
        Ok((object, failed))
    }

    /// Gives each of the programs a load in each of the passes.
    ///
    /// Preparing is what costs, as libbpf searches the kernel's types. So it is done once, and
    /// again only to get past a program or a map that made it fail.
    pub fn run(&mut self, all: &[usize], caps: Caps, passes: &mut [Pass]) {
        let (mut groups, mut left_out) = (vec![all.to_vec()], LeftOut::new());
        while let Some(mut group) = groups.pop() {
            let fail = |passes: &mut [Pass], programs: &[usize], cause| {
                passes
                    .iter_mut()
                    .for_each(|pass| pass.fail(programs, &cause));
            };
            heartbeat();
            let prepared = (|| {
                let (mut object, failed) = self.open_for(&mut group, &left_out)?;
                for (index, cause) in failed {
                    fail(passes, &[index], cause);
                }
                let _sysctls = (caps.are_unprivileged())
                    .then(|| Sysctls::defended(Defences::VeriFence, Some(caps)))
                    .transpose()?;
                anyhow::Ok(caps.during(|| object.prepare())?.map(|()| object))
            })();
            let failure = match prepared {
                Ok(Ok(mut object)) => {
                    self.note_unverified(&object, &group);
                    for pass in passes.iter_mut() {
                        if let Err(cause) = self.pass(&mut object, &group, caps, &left_out, pass) {
                            pass.fail(&group, &cause);
                        }
                    }
                    continue;
                }
                Ok(Err(failure)) => failure,
                Err(cause) => {
                    fail(passes, &group, cause);
                    continue;
                }
            };

            let cause = explain::cause(&failure);
            let map = explain::subject(&failure, "map");
            let program = explain::subject(&failure, "prog").filter(|_| group.len() > 1);
            if let Some(map) = map.filter(|map| left_out.iter().all(|(name, _)| name != map)) {
                left_out.push((map.into(), cause));
                groups.push(group);
            } else if let Some(name) = program {
                match group.iter().position(|&index| self.names[index] == name) {
                    Some(at) => fail(passes, &[group.remove(at)], anyhow!(cause)),
                    // It is a function that some of them call.
                    None => groups.push(group.split_off(group.len() / 2)),
                }
                groups.push(group);
            } else {
                fail(passes, &group, anyhow!(cause));
            }
        }
    }

    /// Loads the programs together, and one by one if that fails.
    fn pass(
        &mut self,
        object: &mut Object,
        programs: &[usize],
        caps: Caps,
        left_out: &LeftOut,
        pass: &mut Pass,
    ) -> Result<()> {
        let (flags, _sysctls) = match pass.defences {
            Some(defences) => (kernel::flag()?, Sysctls::defended(defences, Some(caps))?),
            None => kernel::check_undefended().map(|()| (0, Sysctls::default()))?,
        };
        let options = &self.request.options;
        let (keep_code, undefined) = (pass.keeps_code, &self.converted.undefined);
        let has_lines = !self.trial && object.btf().is_some();
        let mut attempt = |programs: &[usize], log_level| {
            heartbeat();
            let work = || {
                choose(object, programs);
                object.configure(flags, log_level);
                load(object, programs, caps, keep_code)
            };
            // SAFETY: `Session::new` requires one thread while the session lives.
            let outcome = unsafe { isolate(options.timeout, work) };
            outcome.unwrap_or_else(|cause| Outcome::Failed(Load::error(cause)))
        };

        let mut together = programs.to_vec();
        together.retain(|&index| !self.failing[index]);
        // The log, which has the sizes of the frames, is that of the last program only.
        if together.len() > 1 && !keep_code {
            if let Outcome::Loaded(loads) = attempt(&together, LOG_STATS) {
                for (&index, load) in together.iter().zip(loads) {
                    pass.loads[index] = Some(load);
                }
            }
        }
        for &index in programs {
            if pass.loads[index].is_some() {
                continue;
            }
            let mut outcome = attempt(&[index], LOG_STATS);
            if let Outcome::Unresolved(None) = outcome {
                outcome = attempt(&[index], LOG_PATH);
            }
            let load = match outcome {
                Outcome::Loaded(mut loads) => loads.pop().unwrap_or_default(),
                Outcome::Failed(mut load) => {
                    let is_short =
                        load.verdict == Verdict::Rejected && load.processed <= LONGEST_LOGGED;
                    if has_lines && is_short {
                        load.source = attempt(&[index], LOG_PATH).source();
                    }
                    load
                }
                Outcome::Undefined(symbol) => Load::error(format!(
                    "it uses {}, which the object neither defines nor declares as the kernel's",
                    undefined.get(symbol).map_or("a symbol", String::as_str)
                )),
                Outcome::Unresolved(what) => Load::error(unresolved(what, left_out)),
            };
            self.failing[index] |= load.verdict != Verdict::Ok;
            pass.loads[index] = Some(load);
        }
        Ok(())
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
#[allow(clippy::large_enum_variant, reason = "there is one for each load")]
enum Outcome {
    Loaded(Vec<Load>),
    Failed(Load),
    /// The program reached something that libbpf could not resolve. Only a full log names it.
    Unresolved(Option<String>),
    /// It reached the undefined symbol with this index.
    Undefined(usize),
}

impl Outcome {
    fn source(self) -> Option<Source> {
        match self {
            Self::Failed(load) => load.source,
            _ => None,
        }
    }
}

fn unresolved(what: Option<String>, left_out: &LeftOut) -> String {
    let Some(what) = what else {
        return "it uses a type, a field, a function or a map that this kernel lacks".into();
    };
    let map = (left_out.iter()).find(|(name, _)| what.contains(&format!("map '{name}'")));
    map.map_or(what, |(_, cause)| cause.clone())
}

fn load(object: &mut Object, programs: &[usize], caps: Caps, keep_code: bool) -> Outcome {
    let lines = programs.first().and_then(|&program| object.lines(program));
    match caps.during(|| object.load()) {
        Ok(Ok(())) => {}
        Ok(Err(failure)) => {
            let what = explain::unresolved(&failure);
            if what.is_some() || explain::is_poisoned(&failure) {
                return Outcome::Unresolved(what.map(Into::into));
            }
            if let Some(symbol) = explain::undefined(&failure) {
                return Outcome::Undefined(symbol);
            }
            let at = lines.zip(explain::last_instruction(&failure));
            return Outcome::Failed(Load {
                source: at.and_then(|(lines, at)| object.source(&lines, at)),
                ..explain::classify(&failure)
            });
        }
        Err(cause) => return Outcome::Failed(Load::error(cause)),
    }
    let all: Vec<_> = object.programs().collect();
    let inspect = |&index: &usize| {
        let program = bpf::program_fd(&all[index]).context("libbpf did not load it");
        let load = program.and_then(|fd| barriers::inspect(fd, object.btf().as_ref(), keep_code));
        let mut load = load.unwrap_or_else(Load::error);
        if let Some(translation) = &mut load.translation {
            translation.frames = explain::frames(&object.log());
        }
        load
    };
    Outcome::Loaded(programs.iter().map(inspect).collect())
}
