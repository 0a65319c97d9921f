//! Loads the objects that a driver sends into the running kernel.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read, Write};
use std::slice;

use anyhow::{Context, Result, anyhow, ensure};

use crate::bpf::{self, LOG_PATH, LOG_STATS, Object};
use crate::isolate::isolate;
use crate::kernel::{self, Sysctls};
use crate::wire::{self, Findings, Reply, Request};
use crate::{Caps, Defences, Load, Program, Setting, Verdict, barriers, defaults, elf, explain};

/// Answers requests on stdin until it ends. This is `limen audit --serve`.
///
/// # Safety
///
/// This process has one thread, as it forks and goes on in the child.
pub unsafe fn serve() -> Result<()> {
    wire::send(io::stdout(), &kernel::release())?;
    let (mut input, mut line) = (io::stdin().lock(), String::new());
    while input.read_line(&mut line)? > 0 {
        let request: Request = serde_json::from_str(&line).context("a request is malformed")?;
        let mut bytes = Vec::new();
        (&mut input)
            .take(request.size as u64)
            .read_to_end(&mut bytes)?;
        let reply: Reply = audit_object(&request, bytes).map_err(|error| format!("{error:#}"));
        wire::send(io::stdout(), &reply)?;
        line.clear();
    }
    Ok(())
}

fn heartbeat() {
    // If the driver is gone, the reply will fail too.
    let _ = io::stdout().write_all(b"\n");
}

/// One way to load programs, and what came of it for each.
struct Pass {
    defences: Option<Defences>,
    loads: Vec<Option<Load>>,
}

impl Pass {
    fn fail(&mut self, programs: &[usize], cause: &anyhow::Error) {
        for &index in programs {
            self.loads[index].get_or_insert_with(|| Load::error(cause));
        }
    }
}

/// An object on its way through the passes. Programs go by their index in it.
struct Session<'a> {
    request: &'a Request,
    bytes: &'a [u8],
    names: Vec<String>,
    /// The programs that have failed in some pass, and would spoil a load of several.
    failing: Vec<bool>,
}

/// Maps that the kernel would not make, each with the cause.
type LeftOut = Vec<(String, String)>;

fn open<'a>(bytes: &'a [u8], set: &[Setting]) -> Result<(Object<'a>, Findings)> {
    let mut object = Object::open(bytes)?;
    let mut applied = Vec::new();
    for setting in set {
        if (setting.apply(&mut object)).with_context(|| format!("cannot set {setting}"))? {
            applied.push(setting.clone());
        }
    }
    let findings = Findings {
        assumed: defaults::apply(&mut object)?,
        applied,
        programs: Vec::new(),
    };
    Ok((object, findings))
}

fn audit_object(request: &Request, mut bytes: Vec<u8>) -> Result<Findings> {
    let caps = request.options.caps;
    kernel::check_capabilities(caps)?;
    elf::drop_initial_entries(&mut bytes)?;
    let (object, mut findings) = open(&bytes, &request.set)?;
    let text = |name: &OsStr| name.to_string_lossy().into_owned();
    let (names, sections): (Vec<_>, Vec<_>) = (object.programs())
        .map(|program| (text(program.name()), text(program.section())))
        .unzip();
    let chosen: Vec<_> = (0..names.len())
        .filter(|&index| !request.options.skip.contains(&names[index]))
        .collect();
    ensure!(!chosen.is_empty(), "it has no program to load");

    let ways = [None].into_iter();
    let mut passes: Vec<_> = (ways.chain(request.defences.iter().copied().map(Some)))
        .map(|defences| Pass {
            defences,
            loads: vec![None; names.len()],
        })
        .collect();
    let mut session = Session {
        request,
        bytes: &bytes,
        failing: vec![false; names.len()],
        names,
    };
    let defended = caps.map_or_else(Caps::effective, Ok)?;
    let undefended = caps.map_or(defended, Caps::undefended);
    if elf::has_jump_tables(&bytes)? {
        // The kernel gives a jump table to one load only.
        for pass in &mut passes {
            let caps = pass.defences.map_or(undefended, |_| defended);
            for &index in &chosen {
                session.run(None, &[index], caps, slice::from_mut(pass));
            }
        }
    } else if defended == undefended {
        session.run(Some(object), &chosen, defended, &mut passes);
    } else {
        // A map remembers its maker's capabilities.
        let (first, rest) = passes.split_at_mut(1);
        session.run(Some(object), &chosen, undefended, first);
        session.run(None, &chosen, defended, rest);
    }

    for defended in &passes[1..] {
        let program = |&index: &usize| Program {
            name: session.names[index].clone(),
            section: sections[index].clone(),
            undefended: passes[0].loads[index].clone().unwrap_or_default(),
            defended: defended.loads[index].clone().unwrap_or_default(),
        };
        findings.programs.push(chosen.iter().map(program).collect());
    }
    Ok(findings)
}

fn choose(object: &mut Object, programs: &[usize]) {
    for (index, mut program) in object.programs_mut().enumerate() {
        program.set_autoload(programs.binary_search(&index).is_ok());
    }
}

impl<'a> Session<'a> {
    /// Gives each of the programs a load in each of the passes.
    ///
    /// Preparing is what costs, as libbpf searches the kernel's types. So it is done once, and
    /// again only to get past a program or a map that made it fail.
    fn run(
        &mut self,
        mut opened: Option<Object<'a>>,
        all: &[usize],
        caps: Caps,
        passes: &mut [Pass],
    ) {
        let (mut groups, mut left_out) = (vec![all.to_vec()], LeftOut::new());
        while let Some(mut group) = groups.pop() {
            let fail = |passes: &mut [Pass], programs: &[usize], cause| {
                passes
                    .iter_mut()
                    .for_each(|pass| pass.fail(programs, &cause));
            };
            heartbeat();
            let prepared = (|| {
                let mut object = match opened.take() {
                    Some(object) => object,
                    None => open(self.bytes, &self.request.set)?.0,
                };
                choose(&mut object, &group);
                for mut map in object.maps_mut() {
                    if left_out.iter().any(|(name, _)| map.name() == name.as_str()) {
                        map.set_autocreate(false)?;
                    }
                }
                let _sysctls = (caps.are_unprivileged())
                    .then(|| Sysctls::defended(Defences::VeriFence, Some(caps)))
                    .transpose()?;
                anyhow::Ok(caps.during(|| object.prepare())?.map(|()| object))
            })();
            let failure = match prepared {
                Ok(Ok(mut object)) => {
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
        let mut attempt = |programs: &[usize], log_level| {
            heartbeat();
            let work = || {
                choose(object, programs);
                object.configure(flags, log_level);
                load(object, programs, caps, options.code)
            };
            // SAFETY: only `serve` leads here, and its contract is that there is one thread.
            let outcome = unsafe { isolate(options.timeout, work) };
            outcome.unwrap_or_else(|cause| Outcome::Failed(Load::error(cause)))
        };

        let mut together = programs.to_vec();
        together.retain(|&index| !self.failing[index]);
        if together.len() > 1 {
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
                Outcome::Failed(load) => load,
                Outcome::Unresolved(what) => Load::error(unresolved(what, left_out)),
            };
            self.failing[index] |= load.verdict != Verdict::Ok;
            pass.loads[index] = Some(load);
        }
        Ok(())
    }
}

#[derive(serde::Serialize, serde::Deserialize)]
enum Outcome {
    Loaded(Vec<Load>),
    Failed(Load),
    /// The program reached something that libbpf could not resolve. Only a full log names it.
    Unresolved(Option<String>),
}

fn unresolved(what: Option<String>, left_out: &LeftOut) -> String {
    let Some(what) = what else {
        return "it uses a type, a field, a function or a map that this kernel lacks".into();
    };
    let map = (left_out.iter()).find(|(name, _)| what.contains(&format!("map '{name}'")));
    map.map_or(what, |(_, cause)| cause.clone())
}

fn load(object: &mut Object, programs: &[usize], caps: Caps, keep_code: bool) -> Outcome {
    match caps.during(|| object.load()) {
        Ok(Ok(())) => {}
        Ok(Err(failure)) => {
            let what = explain::unresolved(&failure);
            if what.is_some() || explain::is_poisoned(&failure) {
                return Outcome::Unresolved(what.map(Into::into));
            }
            return Outcome::Failed(explain::classify(&failure));
        }
        Err(cause) => return Outcome::Failed(Load::error(cause)),
    }
    let all: Vec<_> = object.programs().collect();
    let inspect = |&index: &usize| {
        let program = bpf::program_fd(&all[index]).context("libbpf did not load it");
        let load = program.and_then(|fd| barriers::inspect(fd, object.btf().as_ref(), keep_code));
        load.unwrap_or_else(Load::error)
    };
    Outcome::Loaded(programs.iter().map(inspect).collect())
}
