//! Audits the objects that a driver sends, in the running kernel.

use std::io::{self, BufRead, Read};
use std::slice;

use anyhow::{Context, Result, ensure};

use crate::convert::convert;
use crate::session::{Pass, Session};
use crate::wire::{self, Findings, Reply, Request};
use crate::{Caps, Program, elf, kernel, translation};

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
        // SAFETY: our contract is that there is one thread.
        let reply = unsafe { audit_object(&request, &bytes) };
        let reply: Reply = reply.map_err(|error| format!("{error:#}"));
        wire::send(io::stdout(), &reply)?;
        line.clear();
    }
    Ok(())
}

/// # Safety
///
/// As for [`serve`].
unsafe fn audit_object(request: &Request, bytes: &[u8]) -> Result<Findings> {
    let caps = request.options.caps;
    kernel::check_capabilities(caps)?;
    if request.options.code {
        // Once, and not in each child.
        translation::symbols();
    }
    let defended = caps.map_or_else(Caps::effective, Ok)?;
    let undefended = caps.map_or(defended, Caps::undefended);
    let converted = convert(bytes)?;
    // SAFETY: our contract is that there is one thread.
    let mut session = unsafe { Session::new(request, &converted) }?;
    ensure!(
        !session.names.is_empty(),
        "it has no program: no section holds code that is not called"
    );
    let chosen: Vec<_> = (0..session.names.len())
        .filter(|&index| !request.options.skip.contains(&session.names[index]))
        .collect();
    ensure!(!chosen.is_empty(), "--skip leaves out all its programs");
    session.try_types(&chosen, undefended);

    let ways = [None].into_iter();
    let mut passes: Vec<_> = (ways.chain(request.defences.iter().copied().map(Some)))
        .map(|defences| Pass::new(defences, session.names.len()))
        .collect();
    if let Some(pass) = passes.get_mut(1) {
        pass.keeps_code = request.options.code;
    }
    if elf::has_jump_tables(bytes)? {
        // The kernel gives a jump table to one load only.
        for pass in &mut passes {
            let caps = pass.defences.map_or(undefended, |_| defended);
            for &index in &chosen {
                session.run(&[index], caps, slice::from_mut(pass));
            }
        }
    } else if defended == undefended {
        session.run(&chosen, defended, &mut passes);
    } else {
        // A map remembers its maker's capabilities.
        let (first, rest) = passes.split_at_mut(1);
        session.run(&chosen, undefended, first);
        session.run(&chosen, defended, rest);
    }

    let mut findings = session.findings();
    for defended in &passes[1..] {
        let program = |&index: &usize| Program {
            name: session.names[index].clone(),
            section: session.sections[index].clone(),
            undefended: passes[0].loads[index].clone().unwrap_or_default(),
            defended: defended.loads[index].clone().unwrap_or_default(),
        };
        findings.programs.push(chosen.iter().map(program).collect());
    }
    Ok(findings)
}
