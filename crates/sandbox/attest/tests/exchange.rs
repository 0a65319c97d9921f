//! The exchange between an owner and an enclave, with a host in between.

use limen_attest::exchange::{
    Error, Greeting, MAX_MESSAGE, MAX_VARIABLES, Secrets, Session, Wants, is_reserved, public_key,
};

const KEY: [u8; 32] = [7; 32];

fn entropy(bytes: &mut [u8]) {
    bytes.fill_with(|| fastrand::u8(..));
}

fn wants() -> Wants {
    Wants {
        folder_key: true,
        variables: vec![b"TOKEN".to_vec()],
    }
}

fn secrets(value: &[u8]) -> Secrets {
    Secrets {
        folder_key: Some(KEY),
        variables: vec![[b"TOKEN=", value].concat()],
    }
}

/// A whole exchange, in which `host` sees each of the four messages and may change it.
/// A quote that holds other data than the owner expects counts as forged.
fn exchange(given: &Secrets, mut host: impl FnMut(usize, &mut Vec<u8>)) -> Result<(), Error> {
    let mut pass = |index, mut message| {
        host(index, &mut message);
        message
    };
    let (owner, greeting) = Greeting::new(&KEY, entropy)?;
    let (mut enclave, offer) =
        Session::new(&public_key(&KEY), &wants(), &pass(0, greeting), entropy)?;
    let mut owner = owner.read(&pass(1, offer))?;
    if owner.report_data != enclave.report_data {
        return Err(Error::Forged);
    }
    assert!(is_reserved(&owner.report_data) && owner.wants == wants());
    let taken = enclave.read(&pass(2, owner.deliver(given)?))?;
    assert!(taken == *given && wants().are_met_by(&taken));
    assert_eq!(owner.refusal(&pass(3, enclave.receipt("")?))?, None);
    Ok(())
}

#[test]
fn no_message_shows_a_secret_or_survives_a_change() {
    fastrand::seed(17);
    let (given, mut lens) = (secrets(b"open sesame"), Vec::new());
    let shows = |message: &[u8], part: &[u8]| message.windows(part.len()).any(|it| it == part);
    let listen = |_, message: &mut Vec<u8>| {
        assert!(!shows(message, &KEY) && !shows(message, b"sesame"));
        lens.push(message.len());
    };
    assert_eq!(exchange(&given, listen), Ok(()));
    for (changed, len) in lens.into_iter().enumerate() {
        for at in (0..len).step_by(13).chain([len - 1]) {
            let flip = |index, message: &mut Vec<u8>| {
                if index == changed {
                    message[at] ^= 1;
                }
            };
            assert!(exchange(&given, flip).is_err(), "{changed} {at}");
        }
        let cut = |index, it: &mut Vec<u8>| it.truncate(it.len() - usize::from(index == changed));
        assert!(exchange(&given, cut).is_err(), "{changed}");
    }
}

#[test]
fn a_recorded_message_is_of_no_use_in_another_exchange() {
    let (given, mut recorded) = (secrets(b"x"), Vec::new());
    exchange(&given, |_, message| recorded.push(message.clone())).unwrap();
    for (replayed, old) in recorded.iter().enumerate() {
        let replay = |index, message: &mut Vec<u8>| {
            if index == replayed {
                message.clone_from(old);
            }
        };
        assert_eq!(exchange(&given, replay), Err(Error::Forged));
    }
}

#[test]
fn nobody_else_passes_for_the_owner() {
    let answer = |greeting: &[u8]| Session::new(&public_key(&KEY), &wants(), greeting, entropy);
    let (stranger, mut greeting) = Greeting::new(&[8; 32], entropy).unwrap();
    assert_eq!(answer(&greeting).err(), Some(Error::OtherOwner));
    greeting[32..64].copy_from_slice(&public_key(&KEY));
    let (_, offer) = answer(&greeting).unwrap();
    assert_eq!(stranger.read(&offer).err(), Some(Error::Forged));
    assert_eq!(answer(b"GET /").err(), Some(Error::OtherProtocol));
}

#[test]
fn the_largest_secrets_fit_in_a_message() {
    let value = vec![b'x'; MAX_VARIABLES];
    let fits = |_, message: &mut Vec<u8>| assert!(message.len() <= MAX_MESSAGE);
    assert_eq!(exchange(&secrets(&value[7..]), fits), Ok(()));
    assert_eq!(exchange(&secrets(&value[6..]), fits), Err(Error::TooLarge));
    assert_eq!(exchange(&secrets(b"a\0b"), fits), Err(Error::Malformed));
}

#[test]
fn an_enclave_takes_only_what_it_asked_for() {
    let changes: [fn(&mut Secrets); 4] = [
        |it| it.folder_key = None,
        |it| it.variables.clear(),
        |it| it.variables.push(b"LD_PRELOAD=x".to_vec()),
        |it| it.variables[0] = b"TOKENS=x".to_vec(),
    ];
    for change in changes {
        let mut given = secrets(b"x");
        change(&mut given);
        assert!(!wants().are_met_by(&given));
    }
}
