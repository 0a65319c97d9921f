//! `limen attest`: verify an enclave's evidence, and hand it secrets.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use clap::ArgGroup;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use limen_attest::exchange::{MAX_VARIABLES, public_key};
use limen_dcap::{Evidence, MAX_QUOTE, Policy, Weakness, test_root};
use limen_policy::say::escaped;
use limen_policy::{Enclave, Endpoint, quoted};
use limen_sgx::{Claimant, hex, read_key};

/// The largest file of collateral. Intel's has about 15,000 bytes.
const MAX_COLLATERAL: usize = 4 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
#[command(
    group = ArgGroup::new("action").required(true),
    after_help = "Name the enclave by --mrenclave, by --mrsigner, or by both, as `limen sign` printed them.\n\n\
                  Examples:\n  limen attest --key owner.key --print-owner\n  \
                  limen attest server:4433 --key owner.key --secret TOKEN --collateral collateral.json \
                  --mrenclave 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef\n  \
                  limen attest --quote quote.bin --pccs https://api.trustedservices.intel.com \
                  --mrsigner 0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"
)]
pub struct Args {
    /// Where an enclave waits for its owner: see `limen run --attest`
    #[arg(value_name = "ADDR:PORT", group = "action", requires = "key")]
    address: Option<Endpoint>,
    /// Only verify this quote, such as one that a program has read from /dev/attestation/quote
    #[arg(long, value_name = "FILE", group = "action", conflicts_with_all = ["key", "secret", "secret_file"])]
    quote: Option<PathBuf>,
    /// Only print the line for a manifest's [enclave] that names the key's holder as the owner
    #[arg(long, group = "action", requires = "key")]
    print_owner: bool,
    /// The owner's key, as for `limen encrypt`. An enclave that has encrypted folders gets it
    #[arg(long, value_name = "FILE")]
    key: Option<PathBuf>,
    /// Deliver a variable of enclave.secrets. Without a value, it is taken from the environment
    #[arg(long, value_name = "NAME[=VALUE]")]
    secret: Vec<OsString>,
    /// Deliver one whose value is a file's text, without the end of its last line
    #[arg(long, value_name = "NAME=FILE")]
    secret_file: Vec<OsString>,
    /// The MRENCLAVE that it must have
    #[arg(long, value_name = "HEX", value_parser = hash)]
    mrenclave: Option<[u8; 32]>,
    /// The MRSIGNER that it must have
    #[arg(long, value_name = "HEX", value_parser = hash)]
    mrsigner: Option<[u8; 32]>,
    /// The enclave.product that it must have [default: 0, unless there is a --mrenclave]
    #[arg(long, value_name = "N")]
    product: Option<u16>,
    /// The lowest enclave.security_version that it may have
    #[arg(long, value_name = "N", default_value = "0")]
    min_security_version: u16,
    /// Trust the enclave in spite of this
    #[arg(long, value_name = "WEAKNESS", value_delimiter = ',', value_parser = weakness())]
    allow: Vec<Weakness>,
    /// Take Intel's collateral from this JSON file
    #[arg(long, value_name = "FILE", conflicts_with = "pccs")]
    collateral: Option<PathBuf>,
    /// Fetch it from Intel's certification service, or from a cache of that
    #[arg(long, value_name = "URL")]
    pccs: Option<String>,
    /// With --quote: the bytes that its report data must hold, followed by zeroes
    #[arg(long, value_name = "HEX", value_parser = report_data, conflicts_with = "address")]
    report_data: Option<[u8; 64]>,
    /// With --quote: verify it as of this time, such as 2025-07-01 or 2025-07-01T12:00:00Z
    #[arg(long, value_name = "TIME", value_parser = time, conflicts_with = "address")]
    at: Option<u64>,
}

pub fn hash(text: &str) -> Result<[u8; 32], &'static str> {
    hex::FromHex::from_hex(text.trim()).map_err(|_| "expected 64 hexadecimal digits")
}

fn report_data(text: &str) -> Result<[u8; 64], &'static str> {
    let (text, mut data) = (text.trim(), [0; 64]);
    let start = data.get_mut(..text.len() / 2);
    let decoded = start.and_then(|start| hex::decode_to_slice(text, start).ok());
    decoded.ok_or("expected at most 64 bytes, each as two hexadecimal digits")?;
    Ok(data)
}

fn time(text: &str) -> Result<u64, &'static str> {
    let text = text.trim();
    let parse = |text: &str| chrono::DateTime::parse_from_rfc3339(text).ok();
    let time = parse(text).or_else(|| parse(&format!("{text}T00:00:00Z")));
    let seconds = time.and_then(|it| it.timestamp().try_into().ok());
    seconds.ok_or("expected a date such as 2025-07-01, or a time such as 2025-07-01T12:00:00Z")
}

fn weakness() -> impl TypedValueParser<Value = Weakness> {
    let values = Weakness::ALL.map(|it| PossibleValue::new(it.name()).help(it.description()));
    PossibleValuesParser::new(values).try_map(|name| {
        let found = Weakness::ALL.into_iter().find(|it| it.name() == name);
        found.ok_or("no such weakness")
    })
}

fn read(file: &Path, most: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(file)
        .and_then(|it| it.take(most as u64 + 1).read_to_end(&mut bytes))
        .with_context(|| format!("cannot read {}", quoted(file)))?;
    let name = quoted(file);
    ensure!(bytes.len() <= most, "{name} is larger than {most} bytes");
    Ok(bytes)
}

fn split_variable(text: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
    let mut parts = parts.map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
}

/// The secret variables' values by their names.
fn variables(args: &Args) -> Result<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut all = BTreeMap::new();
    for (name, value) in args.secret.iter().map(|it| split_variable(it)) {
        let value = value
            .map(OsStr::to_owned)
            .or_else(|| std::env::var_os(name));
        let value = value.with_context(|| format!("the variable {} is not set", quoted(name)))?;
        all.insert(name.as_bytes().to_vec(), value.into_vec());
    }
    for (name, file) in args.secret_file.iter().map(|it| split_variable(it)) {
        let file = Path::new(file.context("--secret-file takes NAME=FILE")?);
        let bytes = read(file, MAX_VARIABLES)?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes);
        let line = text.strip_suffix(b"\r\n").or(text.strip_suffix(b"\n"));
        let why = "holds a NUL, which no variable can";
        ensure!(!text.contains(&0), "{} {why}", quoted(file));
        all.insert(name.as_bytes().to_vec(), line.unwrap_or(text).to_vec());
    }
    Ok(all)
}

/// An endpoint here is one host and one port, and no range.
fn addresses(endpoint: &Endpoint) -> Result<Vec<SocketAddr>> {
    let found = endpoint
        .to_string()
        .to_socket_addrs()
        .map(Iterator::collect);
    found.with_context(|| format!("cannot find '{endpoint}'"))
}

fn verify(args: &Args, quote: &[u8]) -> Result<Evidence> {
    let collateral = match (&args.collateral, &args.pccs) {
        _ if limen_dcap::is_from_test_root(quote)? => test_root::collateral(),
        (Some(file), _) => limen_dcap::parse_collateral(&read(file, MAX_COLLATERAL)?)
            .with_context(|| format!("{} is not collateral", quoted(file)))?,
        (None, Some(url)) => limen_dcap::fetch_collateral(url, quote)?,
        (None, None) => anyhow::bail!(
            "a quote from hardware is checked against Intel's collateral: give --collateral FILE, \
             or --pccs https://api.trustedservices.intel.com"
        ),
    };
    let now = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
    limen_dcap::verify(quote, &collateral, args.at.unwrap_or(now))
}

/// For `limen run`: the socket on which an enclave waits for its owner, if it has one.
pub fn listen(flag: Option<&Endpoint>, enclave: &Enclave) -> Result<Option<TcpListener>> {
    let address = flag.or(enclave.attest.as_ref());
    if enclave.owner.is_none() || enclave.program.is_none() {
        ensure!(
            address.is_none() && enclave.owner.is_none() && enclave.secrets.is_empty(),
            "only an enclave whose signed manifest has enclave.program and enclave.owner takes secrets"
        );
        return Ok(None);
    }
    let address = address.context(
        "the enclave waits for its owner, so say where: --attest ADDR:PORT (enclave.attest in a manifest)",
    )?;
    let listener = TcpListener::bind(&addresses(address)?[..]);
    listener
        .map(Some)
        .with_context(|| format!("cannot wait for the owner at {address}"))
}

fn connect(address: &Endpoint) -> Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in addresses(address)? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
    }
    outcome.with_context(|| format!("no enclave waits for its owner at {address}"))
}

fn describe(evidence: &Evidence) -> String {
    for weakness in &evidence.weaknesses {
        eprintln!("limen attest: insecure: {}", weakness.description());
    }
    let [measurement, signer] = [evidence.measurement, evidence.signer].map(|it| hex(&it));
    let (product, version) = (evidence.product, evidence.security_version);
    let platform = [std::slice::from_ref(&evidence.status), &evidence.advisories].concat();
    let platform = escaped(platform.join(" ").as_bytes());
    format!(
        "MRENCLAVE {measurement}\nMRSIGNER  {signer}\nISVPRODID {product}\nISVSVN    {version}\nPLATFORM  {platform}"
    )
}

/// Does what the arguments ask, and gives the text for stdout.
fn attest(args: &Args) -> Result<String> {
    let key = args.key.as_deref().map(read_key).transpose()?;
    if let Some(key) = key.filter(|_| args.print_owner) {
        return Ok(format!("owner = \"{}\"", hex(&public_key(&key))));
    }
    ensure!(
        args.mrenclave.is_some() || args.mrsigner.is_some(),
        "say which enclave to trust, with --mrenclave or --mrsigner"
    );
    let policy = Policy {
        measurement: args.mrenclave,
        signer: args.mrsigner,
        product: args.product,
        min_security_version: args.min_security_version,
        allowed: args.allow.clone(),
    };
    if let Some((address, key)) = args.address.as_ref().zip(key) {
        let variables = variables(args)?;
        let claimant = Claimant::greet(connect(address)?, key)?;
        let evidence = verify(args, claimant.quote())?;
        let delivered = claimant.deliver(&evidence, &policy, &variables)?;
        let delivered = delivered.iter().map(|it| format!("\nDELIVERED {it}"));
        return Ok(describe(&evidence) + &delivered.collect::<String>());
    }
    let file = args
        .quote
        .as_deref()
        .context("there is nothing to verify")?;
    let evidence = verify(args, &read(file, MAX_QUOTE)?)?;
    policy.check(&evidence)?;
    let data = hex(&evidence.report_data);
    ensure!(
        args.report_data.is_none_or(|it| it == evidence.report_data),
        "the quote holds other report data: {data}"
    );
    Ok(format!("{}\nDATA      {data}", describe(&evidence)))
}

pub fn run(args: Args) -> Result<ExitCode> {
    // The reasons quote what a stranger has sent.
    let text = attest(&args)
        .map_err(|error| anyhow::Error::msg(escaped(format!("{error:#}").as_bytes())))?;
    writeln!(io::stdout(), "{text}").context("cannot print the result")?;
    Ok(ExitCode::SUCCESS)
}
