//! The calls, and their form on the way from a sandbox to the keeper.

use limen_protocol::request::Field;

/// The commands of `shmctl`, `semctl` and `msgctl`.
#[expect(missing_docs, reason = "the names are Linux's")]
pub mod command {
    pub const IPC_RMID: i32 = 0;
    pub const IPC_SET: i32 = 1;
    pub const IPC_STAT: i32 = 2;
    pub const IPC_INFO: i32 = 3;
    pub const SHM_LOCK: i32 = 11;
    pub const SHM_UNLOCK: i32 = 12;
    pub const SHM_STAT: i32 = 13;
    pub const SHM_INFO: i32 = 14;
    pub const SHM_STAT_ANY: i32 = 15;
    pub const GETPID: i32 = 11;
    pub const GETVAL: i32 = 12;
    pub const GETALL: i32 = 13;
    pub const GETNCNT: i32 = 14;
    pub const GETZCNT: i32 = 15;
    pub const SETVAL: i32 = 16;
    pub const SETALL: i32 = 17;
    pub const SEM_STAT: i32 = 18;
    pub const SEM_INFO: i32 = 19;
    pub const SEM_STAT_ANY: i32 = 20;
    pub const MSG_STAT: i32 = 11;
    pub const MSG_INFO: i32 = 12;
    pub const MSG_STAT_ANY: i32 = 13;
}

/// A kind of System V object.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// A shared memory segment.
    Shm,
    /// A set of semaphores.
    Sem,
    /// A message queue.
    Msg,
}

impl Kind {
    /// The size of the structure that `IPC_STAT` gives and `IPC_SET` takes.
    pub const fn status_size(self) -> usize {
        match self {
            Self::Shm => 112,
            Self::Sem => 104,
            Self::Msg => 120,
        }
    }
}

impl Field for Kind {
    fn to_word(self) -> u64 {
        self as u64
    }

    fn from_word(word: u64) -> Self {
        match word {
            0 => Self::Shm,
            1 => Self::Sem,
            _ => Self::Msg,
        }
    }
}

macro_rules! calls {
    ($($(#[$doc:meta])+ $name:ident { $($field:ident: $type:ty),* },)+) => {
        /// A call without its pointers. Flags and structures are those of x86-64 Linux.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(missing_docs, reason = "the fields are the system call's arguments")]
        pub enum Call { $($(#[$doc])+ $name { $($field: $type),* },)+ }

        enum Number { $($name,)+ }

        impl Call {
            /// The size of an encoded one.
            pub const SIZE: usize = 48;

            /// Its number and then its fields, a word for each.
            pub fn encode(self) -> [[u8; 8]; 6] {
                let words: &[u64] = match self {
                    $(Self::$name { $($field),* } => &[Number::$name as u64, $($field.to_word()),*],)+
                };
                core::array::from_fn(|index| words.get(index).unwrap_or(&0).to_ne_bytes())
            }

            /// The inverse, and the bytes that follow.
            pub fn decode(bytes: &[u8]) -> Option<(Self, &[u8])> {
                let (head, rest) = bytes.split_at_checked(Self::SIZE)?;
                let mut words = head.chunks(8).filter_map(<[u8]>::first_chunk);
                let mut next = || words.next().copied().map(u64::from_ne_bytes);
                let number = next()?;
                $(if number == Number::$name as u64 {
                    return Some((Self::$name { $($field: Field::from_word(next()?)),* }, rest));
                })+
                None
            }
        }
    };
}

calls! {
    /// `shmget`.
    ShmGet { key: u32, size: u64, flags: u32 },
    /// Gives a segment's size, and a descriptor to map. `access` has permission bits, from 0 to 7.
    ShmAttach { id: i32, access: u32 },
    /// Says that the caller has unmapped a segment.
    ShmDetach { id: i32 },
    /// `shmctl`. It takes or gives the command's structure.
    ShmCtl { id: i32, command: i32 },

    /// `semget`.
    SemGet { key: u32, count: i32, flags: u32 },
    /// `semop`. It takes the operations.
    SemOp { id: i32 },
    /// Gives how many values `SETALL` takes.
    SemCount { id: i32 },
    /// `semctl`. It takes or gives the command's structure or array. `value` is for `SETVAL`.
    SemCtl { id: i32, number: i32, command: i32, value: i32 },

    /// `msgget`.
    MsgGet { key: u32, flags: u32 },
    /// `msgsnd`. It takes the text.
    MsgSend { id: i32, kind: i64, flags: u32 },
    /// `msgrcv`. It gives a `struct msgbuf`.
    MsgReceive { id: i32, room: usize, kind: i64, flags: u32 },
    /// `msgctl`. It takes or gives the command's structure.
    MsgCtl { id: i32, command: i32 },

    /// Gives the text of a file in /proc/sysvipc.
    List { kind: Kind },

    /// `mq_open`, with the umask applied. It takes the name and gives a descriptor.
    MqOpen { flags: u32, mode: u32, has_limits: bool, max_messages: i64, message_size: i64 },
    /// `mq_unlink`. It takes the name.
    MqUnlink {},
    /// `mq_send`. It takes the message. This and the rest take the queue's descriptor.
    MqSend { priority: u32, may_wait: bool },
    /// `mq_receive`. It gives the message, and its priority as the result.
    MqReceive { room: usize, may_wait: bool },
    /// Gives a `struct mq_attr` without its flags.
    MqAttributes {},
    /// `mq_notify`, where signal 0 is none. For `SIGEV_THREAD` it takes the cookie, and as a
    /// second descriptor the socket to send that on.
    MqNotify { signal: u32, value: u64 },
    /// `mq_notify` without an event.
    MqCancelNotify {},
}
