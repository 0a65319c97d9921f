//! Which function of a file is the routine, and whether it can be one.

use anyhow::{Result, bail, ensure};

/// BPF passes five arguments in registers.
const MAX_ARGS: usize = 5;

#[derive(Debug, PartialEq)]
pub struct Signature {
    pub name: String,
    /// For each argument.
    is_bool: Vec<bool>,
    returns: bool,
    /// What its function returns for a run that has no value: false, NULL or -1.
    pub failure: i8,
}

/// Whether the words around a value in LLVM IR make it a plain integer or pointer.
fn is_scalar(words: &str) -> bool {
    let is_type = |word| matches!(word, "i1" | "i8" | "i16" | "i32" | "i64" | "ptr");
    words.split(' ').any(is_type)
        && !["byval(", "sret(", "{", "<"]
            .iter()
            .any(|mark| words.contains(mark))
}

/// Whether this is a name of ASCII letters, digits and underscores.
pub fn is_identifier(name: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'_';
    !name.is_empty() && name.bytes().all(is_allowed)
}

impl Signature {
    /// Reads it from the file's unoptimised LLVM IR.
    pub fn from_ir(ir: &str) -> Result<Self> {
        let public: Vec<_> = ir
            .lines()
            .filter_map(|line| line.strip_prefix("define "))
            .filter(|line| {
                !line.starts_with("internal ") && !line.starts_with("available_externally ")
            })
            .filter_map(|line| {
                let (result, rest) = line.split_once(" @")?;
                let (name, rest) = rest.split_once('(')?;
                Some((result, name, &rest[..rest.rfind(')')?]))
            })
            .collect();
        let [(result, name, parameters)] = public[..] else {
            let names: Vec<_> = public.iter().map(|function| function.1).collect();
            ensure!(
                !names.is_empty(),
                "no routine: it is the file's one function that is not static"
            );
            bail!(
                "only the routine may be public, so make all but one of these static: {}",
                names.join(", ")
            );
        };

        ensure!(
            is_identifier(name),
            "the routine's name must be ASCII letters, digits and underscores"
        );
        ensure!(
            name != "main",
            "a routine is called by a program, so it cannot be main()"
        );
        let returns = !result.ends_with("void");
        let parameters: Vec<_> = parameters
            .split(", ")
            .filter(|parameter| !parameter.is_empty())
            .collect();
        ensure!(
            (!returns || is_scalar(result))
                && parameters.iter().all(|parameter| is_scalar(parameter)),
            "{name}() can only take and return integers and pointers, in a fixed number"
        );
        ensure!(
            parameters.len() <= MAX_ARGS,
            "{name}() has {} arguments and the limit is {MAX_ARGS}: pass a pointer to a structure",
            parameters.len()
        );
        Ok(Self {
            name: name.into(),
            is_bool: parameters.iter().map(|p| p.starts_with("i1 ")).collect(),
            returns,
            failure: if result.ends_with("i1") || result.ends_with("ptr") {
                0
            } else {
                -1
            },
        })
    }

    /// Statements that call the routine with `words` and leave its value in `__result`.
    fn call(&self, words: &str) -> String {
        let arguments: Vec<_> = (self.is_bool.iter().enumerate())
            // Only the low byte of a bool's register is defined.
            .map(|(i, &is_bool)| format!("{}{words}[{i}]", if is_bool { "(char)" } else { "" }))
            .collect();
        let call = format!("{}({})", self.name, arguments.join(", "));
        let value = if self.returns {
            format!("(long){call}")
        } else {
            format!("({call}, 0)")
        };
        format!("#pragma clang diagnostic ignored \"-Wint-conversion\"\nlong __result = {value};")
    }

    /// The BPF program proper: it calls the routine with the words of its context.
    pub fn bpf_entry(&self) -> String {
        // Asking for the context again frees a register for the whole routine.
        format!(
            "#include <limen/routine.h>\n\
             __attribute__((section(\"{}\"), flatten)) int __limen_entry(struct bpf_anycall_ctx *__ctx)\n\
             {{\n{}\nbpf_anycall_context()->word[LIMEN_WORD_RESULT] = __result;\nreturn 0;\n}}\n",
            crate::link::ENTRY_SECTION,
            self.call("__ctx->word")
        )
    }

    /// What the run-time code calls the twin through, so that both forms convert alike.
    ///
    /// The public function is here too. In the run-time code, its name could be that of a static one.
    pub fn twin_entry(&self) -> String {
        let (name, call) = (&self.name, self.call("__words"));
        let parameters = "long __0, long __1, long __2, long __3, long __4";
        format!(
            "long limen_enter_{name}(const long *__words)\n{{\n{call}\nreturn __result;\n}}\n\
             long limen_function_{name}({parameters});\n\
             __attribute__((visibility(\"default\"))) long __limen_public({parameters}) __asm__(\"{name}\");\n\
             long __limen_public({parameters})\n\
             {{\nreturn limen_function_{name}(__0, __1, __2, __3, __4);\n}}\n"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_public_function() {
        let ir = "define internal i32 @helper() #0 {\ndefine dso_local void @f(ptr noundef %0, i8 noundef signext %1) #0 {";
        let expected = Signature {
            name: "f".into(),
            is_bool: vec![false; 2],
            returns: false,
            failure: -1,
        };
        assert_eq!(Signature::from_ir(ir).unwrap(), expected);
        for result in ["zeroext i1", "ptr"] {
            let ir = ir.replace("void", result);
            assert_eq!(Signature::from_ir(&ir).unwrap().failure, 0);
        }
    }

    #[test]
    fn refuses_what_registers_cannot_carry() {
        for function in [
            "double @f()",
            "{ i64, i64 } @f()",
            "i64 @f(float noundef %0)",
            "i64 @f(i32 noundef %0, ...)",
            "i64 @f(ptr noundef byval(%struct.s) align 8 %0)",
        ] {
            let error =
                Signature::from_ir(&format!("define dso_local {function} #0 {{")).unwrap_err();
            assert!(
                error.to_string().contains("integers and pointers"),
                "{function}: {error}"
            );
        }
    }
}
