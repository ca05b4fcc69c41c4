//! Names every public item that the `airlock` and `airlock-rootfs-builder` crates were released with.
//!
//! Most of the check is that this file compiles. Each `const _` holds code as a user of the release could
//! have written it, with every type spelled out. Add to it at a release, and never change what is here.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// Requires that each of the types implements all of the traits.
macro_rules! implements {
    ([$($type:ty),+]: $($bounds:tt)+) => {
        const _: () = {
            const fn check<T: $($bounds)+>() {}
            $(check::<$type>();)+
        };
    };
}

/// Requires the exact type of each named field.
macro_rules! has_fields {
    ($type:ty { $($field:ident: $field_type:ty),+ $(,)? }) => {
        const _: fn($type) = |value| {
            $(let _: *const $field_type = &raw const value.$field;)+
        };
    };
}

/// As `has_fields`, for a struct that users can write as a literal, which a new field would break.
macro_rules! has_only_fields {
    ($type:ident { $($field:ident: $field_type:ty),+ $(,)? }) => {
        has_fields!($type { $($field: $field_type),+ });
        const _: fn($type) -> $type = |value| $type { $($field: value.$field),+ };
    };
}

mod client {
    use std::ops::RangeBounds;
    use std::process::ExitCode;

    use airlock::{
        Change, ChangeKind, Client, Command, Error, ErrorKind, Event, Exit, FileInfo, FileKind, Files, Input,
        Output, Process, Sandbox, SandboxOptions, Watcher,
    };
    use tokio::io::{AsyncRead, AsyncWrite};

    use super::*;

    /// Requires a future that gives a `T`, and that `tokio::spawn` would take.
    fn gives<T>(_: impl Future<Output = Result<T, Error>> + Send) {}

    implements!([Client, Sandbox, Files, Command, SandboxOptions, Output, Error]: Clone);
    implements!([Client, Sandbox, Files, Command, SandboxOptions, Output, Error]: Debug + Send + Sync + Unpin);
    implements!([Process, Watcher, Input]: Debug + Send + Sync + Unpin);
    implements!([FileInfo, Change, Event]: Clone + Debug + Eq + Send + Sync + Unpin);
    implements!([ErrorKind, Exit, FileKind, ChangeKind]: Copy + Debug + Eq + Send + Sync + Unpin);
    implements!([Command, SandboxOptions, Output, Error, FileInfo, Change, Event]: UnwindSafe + RefUnwindSafe);
    implements!([SandboxOptions]: Default);
    implements!([Error]: std::error::Error + Display + 'static);

    const _: fn() -> ExitCode = airlock::cli::main;

    const _: fn(&Error) -> ErrorKind = Error::kind;
    const _: fn(&Error) -> Option<Duration> = Error::retry_after;
    const _: [ErrorKind; 11] = [
        ErrorKind::Invalid,
        ErrorKind::NotFound,
        ErrorKind::AlreadyExists,
        ErrorKind::PermissionDenied,
        ErrorKind::Exhausted,
        ErrorKind::Refused,
        ErrorKind::Unavailable,
        ErrorKind::CommandNotFound,
        ErrorKind::NotExecutable,
        ErrorKind::UnknownUser,
        ErrorKind::Other,
    ];

    // These functions are generic, so that a parameter can't become narrower than its released bound.
    fn connecting(home: impl AsRef<Path> + Send) {
        gives::<Client>(Client::connect());
        gives::<Client>(Client::connect_to(home));
    }
    const _: fn(PathBuf) = connecting;

    const _: fn(&Client, SandboxOptions, &str, u32) = |client, options, name, count| {
        gives::<Sandbox>(client.create(options));
        gives::<Sandbox>(client.sandbox(name));
        gives::<Vec<Sandbox>>(client.sandboxes());
        gives::<Vec<Sandbox>>(client.fork(name, count));
        gives::<()>(client.remove_checkpoint(name));
    };

    fn text_options(options: SandboxOptions, text: impl Into<String> + Copy) -> SandboxOptions {
        options
            .template(text)
            .name(text)
            .env(text, text)
            .label(text, text)
            .allow(text)
            .deny(text)
            .secret(text)
    }
    const _: fn(SandboxOptions, &'static str) -> SandboxOptions = text_options;
    const _: fn(SandboxOptions, u32) -> SandboxOptions = SandboxOptions::cpus;
    const _: fn(SandboxOptions, u64) -> SandboxOptions = SandboxOptions::memory;
    const _: fn(SandboxOptions, u64) -> SandboxOptions = SandboxOptions::disk;
    const _: fn(SandboxOptions, Duration) -> SandboxOptions = SandboxOptions::ttl;
    const _: fn(SandboxOptions, Duration) -> SandboxOptions = SandboxOptions::idle_pause;
    const _: fn(SandboxOptions) -> SandboxOptions = SandboxOptions::ephemeral;

    const _: fn(&Sandbox) -> &str = Sandbox::id;
    const _: fn(&Sandbox) -> Files = Sandbox::files;
    const _: fn(&Sandbox, Command, &str, u32) = |sandbox, command, id, count| {
        gives::<()>(sandbox.remove());
        gives::<()>(sandbox.pause());
        gives::<()>(sandbox.resume());
        gives::<String>(sandbox.checkpoint());
        gives::<()>(sandbox.rollback(id));
        gives::<Vec<Sandbox>>(sandbox.fork(count));
        gives::<Process>(sandbox.spawn(command.clone()));
        gives::<Output>(sandbox.run(command));
        gives::<Process>(sandbox.attach(id));
    };

    fn command(
        argv: impl IntoIterator<Item = impl AsRef<OsStr>>,
        word: impl AsRef<OsStr> + Copy,
        user: impl Into<String>,
        folder: impl AsRef<Path>,
    ) -> Command {
        Command::new(argv).env(word, word).user(user).current_dir(folder)
    }
    const _: fn(Vec<String>, &'static str, String, PathBuf) -> Command = command;
    const _: fn(Command, Duration) -> Command = Command::timeout;
    const _: fn(Command) -> Command = Command::stdin;
    const _: fn(Command, u16, u16) -> Command = Command::terminal;

    const _: [fn(i32) -> Exit; 2] = [Exit::Code, Exit::Signal];
    const _: [Exit; 2] = [Exit::TimedOut, Exit::OutOfMemory];
    const _: fn(Exit) -> i32 = Exit::code;
    const _: [fn(Vec<u8>) -> Event; 2] = [Event::Stdout, Event::Stderr];
    const _: fn(Exit) -> Event = Event::Exit;
    has_fields!(Output { stdout: Vec<u8>, stderr: Vec<u8>, exit: Exit });

    const _: fn(&Process) -> &str = Process::id;
    const _: fn(&Process) -> u64 = Process::dropped;
    const _: fn(&mut Process) -> Option<Input> = Process::take_stdin;
    const _: fn(&mut Process) = |process| gives::<Event>(process.next_event());
    const _: fn(&Process, i32, u16) = |process, signal, size| {
        gives::<()>(process.signal(signal));
        gives::<()>(process.resize(size, size));
    };

    fn writing(input: &mut Input, data: impl Into<Vec<u8>> + Send) {
        gives::<()>(input.write(data));
    }
    const _: fn(&mut Input, String) = writing;
    const _: fn(Input) = Input::close;

    fn file_operations(
        files: &Files,
        path: impl AsRef<Path> + Copy + Send,
        name: impl AsRef<OsStr> + Copy + Send,
        data: impl AsRef<[u8]> + Copy + Send,
        user: impl Into<String>,
    ) -> Files {
        gives::<Vec<u8>>(files.read(path));
        gives::<()>(files.write(path, data));
        gives::<FileInfo>(files.stat(path));
        gives::<Vec<FileInfo>>(files.list(path));
        gives::<()>(files.create_dir(path));
        gives::<()>(files.rename(path, path));
        gives::<()>(files.remove(path));
        gives::<()>(files.chmod(path, 0_u32));
        gives::<BTreeMap<OsString, Vec<u8>>>(files.xattrs(path));
        gives::<()>(files.set_xattr(path, name, data));
        gives::<()>(files.remove_xattr(path, name));
        gives::<Watcher>(files.watch(path, true));
        files.user(user)
    }
    const _: fn(&Files, &'static str, &'static str, &'static str, String) -> Files = file_operations;

    fn file_streams(
        files: &Files,
        path: impl AsRef<Path> + Copy + Send,
        range: impl RangeBounds<u64> + Send,
        source: &mut (impl AsyncRead + Unpin + Send),
        out: &mut (impl AsyncWrite + Unpin + Send),
    ) {
        gives::<u64>(files.download(path, range, out));
        gives::<()>(files.upload(path, source));
    }
    const _: fn(&Files) = |files| file_streams(files, "", .., &mut tokio::io::empty(), &mut Vec::new());

    has_fields!(FileInfo {
        name: OsString,
        kind: FileKind,
        size: u64,
        mode: u32,
        uid: u32,
        gid: u32,
        modified: SystemTime,
        link_target: Option<PathBuf>,
    });
    const _: [FileKind; 4] = [FileKind::File, FileKind::Dir, FileKind::Symlink, FileKind::Other];

    const _: fn(&mut Watcher) = |watcher| gives::<Change>(watcher.next_change());
    has_fields!(Change { kind: ChangeKind, path: PathBuf });
    const _: [ChangeKind; 5] = [
        ChangeKind::Created,
        ChangeKind::Written,
        ChangeKind::Removed,
        ChangeKind::Renamed,
        ChangeKind::Attributes,
    ];

    #[test]
    fn the_released_exit_codes_are_unchanged() {
        let exits = [Exit::Code(3), Exit::Signal(15), Exit::TimedOut, Exit::OutOfMemory];
        assert_eq!(exits.map(Exit::code), [3, 143, 124, 137]);
    }
}

mod rootfs_builder {
    use std::io::{self, Write};
    use std::process::ExitStatus;

    use airlock_rootfs_builder::recipe::{self, Action, Command, Stage, Step, Word};
    use airlock_rootfs_builder::{
        self as builder, Builder, Config, Debian, Error, Host, Inputs, Recipe, Rootfs, Run, Sources, Tally,
        Template,
    };

    use super::*;

    type Build = fn(&Debian, &Path, &Path, &(dyn Fn(&str) + Sync)) -> Result<(), Error>;

    implements!([Config, Debian, Inputs, Sources, Tally]: Clone + Debug + Default + Send + Sync + Unpin);
    implements!([Recipe, Stage, recipe::Copy, Word]: Clone + Debug + Default + PartialEq + Send + Sync + Unpin);
    implements!([Step, Action, Command]: Clone + Debug + PartialEq + Send + Sync + Unpin);
    implements!([Config, Tally]: PartialEq);
    implements!([Tally]: Copy);
    implements!([Run, Template]: Send + Sync + Unpin);
    implements!([Error]: std::error::Error + Display + Send + Sync + 'static);

    const _: &[u8] = builder::AGENT;
    const _: [&str; 4] =
        [builder::BASE_RECIPE, builder::KERNEL_FILE, builder::MODULES_FILE, builder::ROOT_FILE];
    const _: [Build; 3] = [builder::build_base, builder::build_kernel, builder::build_interpreter];
    const _: fn() -> String = builder::interpreter_recipe;
    const _: fn(&Path, u64) -> Result<(), Error> = builder::create_disk;
    const _: fn(&Path, &Path) -> Result<(), Error> = builder::write_initramfs;
    const _: fn(&Path, &Path) -> Result<(), Error> = builder::copy_kernel;
    const _: fn() -> Vec<(&'static str, &'static str)> = builder::missing_tools;
    const _: fn(&str, &Path) -> String = builder::anchor_reference;
    const _: fn() -> Option<PathBuf> = builder::docker_config;
    const _: fn(&str) -> Option<String> = builder::registry_of;

    has_only_fields!(Debian { mirror: Option<String> });
    has_only_fields!(Template { id: String, root: PathBuf, config: Config });
    has_only_fields!(Run { argv: Vec<String>, env: BTreeMap<String, String>, user: String, workdir: String });
    has_only_fields!(Tally { ran: u32, cached: u32 });
    has_only_fields!(Inputs {
        context: PathBuf,
        args: BTreeMap<String, String>,
        target: Option<String>,
        no_cache: bool,
    });
    has_only_fields!(Sources {
        this_host: bool,
        docker_config: Option<PathBuf>,
        plain_http: Vec<String>,
        ca_files: Vec<PathBuf>,
    });
    has_only_fields!(Config {
        env: BTreeMap<String, String>,
        user: String,
        workdir: String,
        entrypoint: Vec<String>,
        cmd: Vec<String>,
        shell: Vec<String>,
    });
    const _: fn(&Config) -> Result<(), Error> = Config::check;

    /// A host that has the released methods and no more, so a new required method breaks it.
    struct NoSandboxes;

    impl Host for NoSandboxes {
        fn progress(&self, line: &str) {
            println!("{line}");
        }

        fn stopped(&self) -> bool {
            false
        }

        fn template(&self, _: &str) -> Result<Option<Template>, Error> {
            Ok(None)
        }

        fn run(&self, _: &Run, _: &Path, _: &mut dyn Write) -> Result<(), Error> {
            Err(Error::Host("this host runs nothing".into()))
        }
    }
    const _: &dyn Host = &NoSandboxes;

    const _: for<'a> fn(&'a dyn Host, Sources, &Path) -> Result<Builder<'a>, Error> =
        |host, sources, folder| Builder::new(host, sources, folder, folder);
    const _: fn(&Builder<'static>, &str) -> Result<Rootfs, Error> = Builder::image;
    const _: fn(&Builder<'static>, &Recipe, &Inputs) -> Result<Rootfs, Error> = Builder::recipe;
    const _: fn(&Builder<'static>, Rootfs, &Path) -> Result<(), Error> = Builder::write;
    const _: fn(&Builder<'static>) -> Tally = Builder::tally;
    const _: fn(&Builder<'static>) -> Vec<String> = Builder::cache_files;
    has_fields!(Rootfs { config: Config });
    const _: fn(&Rootfs) -> &str = Rootfs::id;

    const _: [fn(String) -> Error; 5] =
        [Error::Kernel, Error::Archive, Error::Image, Error::Recipe, Error::Host];
    const _: fn(u64) -> Error = Error::DiskSize;
    const _: Error = Error::Stopped;
    const _: fn(&'static str) -> Error = |name| Error::MissingTool { program: name, package: name };
    const _: fn(PathBuf) -> Error = |path| Error::DiskFull { path };
    const _: fn(&'static str, ExitStatus, String) -> Error =
        |program, status, output| Error::Tool { program, status, output };
    const _: fn(String) -> Error = |output| Error::UserNamespace { output };
    const _: fn(String) -> Error = |output| Error::Namespace { output };
    const _: fn(String, usize, Box<Error>) -> Error = |file, line, cause| Error::Line { file, line, cause };
    const _: fn(PathBuf, io::Error) -> Error = |path, cause| Error::Io { path, cause };

    const _: fn(&Path) -> Result<Recipe, Error> = recipe::Recipe::read;
    has_only_fields!(Recipe { name: String, args: Vec<Step>, stages: Vec<Stage>, ignore: Option<String> });
    has_only_fields!(Step { line: usize, text: String, action: Action });
    has_only_fields!(Stage {
        line: usize,
        from: Word,
        platform: Option<Word>,
        name: Option<String>,
        steps: Vec<Step>,
    });
    type CopyStep = recipe::Copy;
    has_only_fields!(CopyStep {
        sources: Vec<Word>,
        inline: Vec<(String, Word)>,
        destination: Word,
        from: Option<Word>,
        owner: Option<Word>,
        mode: Option<Word>,
        unpack: bool,
    });

    // Users can match these two enums with no wildcard, so a new variant would break them too.
    const _: fn(Action) = |action| match action {
        Action::Run(command) | Action::Cmd(command) | Action::Entrypoint(command) => drop::<Command>(command),
        Action::Copy(copy) => drop::<recipe::Copy>(copy),
        Action::Env(variables) => drop::<Vec<(Word, Word)>>(variables),
        Action::Arg(arguments) => drop::<Vec<(String, Option<Word>)>>(arguments),
        Action::User(word) | Action::Workdir(word) => drop::<Word>(word),
        Action::Shell(argv) => drop::<Vec<String>>(argv),
        Action::Nothing => {}
    };
    const _: fn(Command) = |command| match command {
        Command::Shell(line) => drop::<String>(line),
        Command::Exec(argv) => drop::<Vec<String>>(argv),
    };

    fn literal(text: impl Into<String>) -> Word {
        Word::literal(text)
    }
    const _: fn(String) -> Word = literal;
    const _: fn(&str) -> Result<Word, Error> = Word::parse_text;

    #[test]
    fn the_released_file_names_are_unchanged() {
        let names = [builder::KERNEL_FILE, builder::MODULES_FILE, builder::ROOT_FILE];
        assert_eq!(names, ["vmlinux", "modules.cpio", "root.erofs"]);
    }

    #[test]
    fn the_released_json_forms_are_unchanged() {
        let text =
            r#"{"env":{"A":"b"},"user":"u","workdir":"/w","entrypoint":["e"],"cmd":["c"],"shell":["s"]}"#;
        let config: Config = serde_json::from_str(text).unwrap();
        assert_eq!(serde_json::to_string(&config).unwrap(), text);

        let run = Run { argv: config.cmd, env: config.env, user: config.user, workdir: config.workdir };
        let text = r#"{"argv":["c"],"env":{"A":"b"},"user":"u","workdir":"/w"}"#;
        assert_eq!(serde_json::to_string(&run).unwrap(), text);
    }
}
