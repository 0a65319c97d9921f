//! Whether a genuine quote is of the expected enclave, on a platform that is good enough.

use anyhow::{Result, bail, ensure};

use crate::Evidence;

/// A reason to distrust an enclave, which its owner may overlook.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weakness {
    /// The quote comes from the emulator.
    TestRoot,
    /// It is a debug enclave.
    Debug,
    /// The platform lacks an update.
    Outdated,
    /// The platform is exposed unless its firmware is set up in a certain way.
    ConfigurationNeeded,
    /// The platform is exposed unless the enclave's code defends itself.
    HardeningNeeded,
}

impl Weakness {
    /// Each of them.
    pub const ALL: [Self; 5] = [
        Self::TestRoot,
        Self::Debug,
        Self::Outdated,
        Self::ConfigurationNeeded,
        Self::HardeningNeeded,
    ];

    /// What `limen attest --allow` calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::TestRoot => "test-root",
            Self::Debug => "debug",
            Self::Outdated => "outdated",
            Self::ConfigurationNeeded => "configuration-needed",
            Self::HardeningNeeded => "hardening-needed",
        }
    }

    /// What it means.
    pub fn description(self) -> &'static str {
        match self {
            Self::TestRoot => {
                "the quote comes from the emulator's test root, so anyone could have made it"
            }
            Self::Debug => "it is a debug enclave, so its host can read it",
            Self::Outdated => "the platform's microcode or quoting enclave lacks a security update",
            Self::ConfigurationNeeded => {
                "the platform is exposed to an attack unless its firmware is set up against it"
            }
            Self::HardeningNeeded => {
                "the platform is exposed to an attack unless the enclave's code is hardened against it"
            }
        }
    }
}

/// What is expected of an enclave. It needs a measurement or a signer.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// MRENCLAVE.
    pub measurement: Option<[u8; 32]>,
    /// MRSIGNER.
    pub signer: Option<[u8; 32]>,
    /// ISVPRODID. With a signer and no measurement, `None` means 0.
    pub product: Option<u16>,
    /// The lowest ISVSVN.
    pub min_security_version: u16,
    /// What is overlooked.
    pub allowed: Vec<Weakness>,
}

impl Policy {
    /// Says why the enclave is not to be trusted, if it is not.
    pub fn check(&self, evidence: &Evidence) -> Result<()> {
        ensure!(
            self.measurement.is_some() || self.signer.is_some(),
            "neither a measurement nor a signer is expected, so any enclave would pass"
        );
        for (name, expected, found) in [
            ("measurement", self.measurement, evidence.measurement),
            ("signer", self.signer, evidence.signer),
        ] {
            if let Some(expected) = expected.filter(|&it| it != found) {
                let [found, expected] = [found, expected].map(hex::encode);
                bail!("this is another enclave: its {name} is {found}, not {expected}");
            }
        }
        // A signer alone stands for all of that signer's programs.
        let product = self.product.or(self.measurement.is_none().then_some(0));
        if let Some(expected) = product.filter(|&it| it != evidence.product) {
            let found = evidence.product;
            bail!("this is another enclave: its product is {found}, not {expected}");
        }
        let (found, least) = (evidence.security_version, self.min_security_version);
        ensure!(
            found >= least,
            "the enclave's security version is {found}, which is below {least}"
        );
        let refused = evidence.weaknesses.iter();
        let refused = refused.filter(|it| !self.allowed.contains(it));
        let (names, reasons): (Vec<_>, Vec<_>) =
            refused.map(|it| (it.name(), it.description())).unzip();
        let advisories = match &evidence.advisories[..] {
            [] => String::new(),
            all => format!(" (the platform's advisories: {})", all.join(", ")),
        };
        ensure!(
            names.is_empty(),
            "{}{advisories}. To trust it anyway: --allow {}",
            reasons.join("; "),
            names.join(",")
        );
        Ok(())
    }
}
