//! What a build does without a sandbox. The end-to-end tests have the rest.

use std::cell::RefCell;
use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::tree::{Files, Kind, Tree};
use crate::{
    Config, Dockerfile, Error, Host, Mount, MountKind, Recipe, Run, RunOptions, SecretMount, Sources,
    Template,
};

/// A `RUN` changes nothing, and leaves a line that says what it was given.
#[derive(Default)]
struct NoSandbox(RefCell<Vec<String>>);

impl Host for NoSandbox {
    fn progress(&self, _: &str) {}

    fn stopped(&self) -> bool {
        false
    }

    fn template(&self, name: &str) -> Result<Option<Template>, Error> {
        Err(Error::Host(format!("{name} was looked up")))
    }

    fn run(&self, _: &Run, _: &Path, _: &mut dyn Write) -> Result<(), Error> {
        unreachable!()
    }

    fn run_with(
        &self,
        run: &Run,
        options: &RunOptions,
        _: &Path,
        layer: &mut dyn Write,
    ) -> Result<(), Error> {
        let mount = |mount: &Mount| {
            let kind = match &mount.kind {
                MountKind::Bind(_) => "bind".into(),
                MountKind::Tmpfs { bytes } => format!("tmpfs {bytes}"),
                MountKind::Cache(cache) => {
                    format!("cache {} {:o} {}", cache.id, cache.mode, cache.seed.is_some())
                }
            };
            format!("{kind} {} {}", mount.target, if mount.read_only { "ro" } else { "rw" })
        };
        let secret =
            |secret: &SecretMount| format!("secret {} {:?} {:?}", secret.id, secret.target, secret.env);
        let variables = run.env.iter().map(|(name, value)| format!("{name}={value}"));
        let given =
            variables.chain(options.mounts.iter().map(mount)).chain(options.secrets.iter().map(secret));
        self.0.borrow_mut().push(given.collect::<Vec<_>>().join(", "));
        layer.write_all(&[0; 1024]).map_err(|error| Error::Host(error.to_string()))
    }
}

/// Holds a context and a cache.
struct Project(TempDir, NoSandbox);

impl Project {
    fn new(script: &str) -> Self {
        let project = Self(TempDir::new().unwrap(), NoSandbox::default());
        fs::create_dir(project.0.path().join("context")).unwrap();
        project.sh(script);
        project
    }

    fn sh(&self, script: &str) {
        let script = format!("umask 022; {script}");
        let context = self.0.path().join("context");
        assert!(Command::new("sh").args(["-ec", &script]).current_dir(context).status().unwrap().success());
    }

    /// Gives a line for each file: its path, mode, owner and contents.
    fn build(&self, dockerfile: &str) -> Result<(Vec<String>, Config, Tally), Error> {
        self.build_with(dockerfile, ("GIVEN", "given"))
    }

    fn build_with(&self, dockerfile: &str, arg: (&str, &str)) -> Result<(Vec<String>, Config, Tally), Error> {
        let folder = self.0.path();
        fs::write(folder.join("Dockerfile"), dockerfile).unwrap();
        let builder = Builder::new(&self.1, Sources::default(), &folder.join("cache"), folder)?;
        let args = [(arg.0.into(), arg.1.into())].into();
        let inputs = Inputs { context: folder.join("context"), args, ..Inputs::default() };
        let mut rootfs = builder.dockerfile(&Dockerfile::read(&folder.join("Dockerfile"))?, &inputs)?;
        let root = rootfs.files(&builder.env)?;
        let describe = |(path, id): (Vec<u8>, _)| {
            let node = root.tree().node(id);
            let mut text = String::new();
            match &node.kind {
                Kind::File(extent) => drop(root.open(*extent).unwrap().read_to_string(&mut text)),
                Kind::Symlink(target) => text = format!("-> {}", target.escape_ascii()),
                _ => {}
            }
            let path = path.escape_ascii();
            let meta = &node.meta;
            format!("{path} {:o} {}:{} {text}", meta.permissions, meta.uid, meta.gid).trim().to_owned()
        };
        let files = root.tree().descendants(Tree::ROOT).map(describe).collect();
        Ok((files, rootfs.config, builder.tally()))
    }

    fn files(&self, steps: &str) -> Vec<String> {
        self.build(&format!("FROM scratch\n{steps}")).unwrap().0
    }

    /// Gives the paths of all but folders.
    fn names(&self, steps: &str) -> String {
        let files = self.files(steps);
        let names =
            files.iter().filter(|line| !line.contains(" 755 ")).flat_map(|line| line.split(' ').next());
        names.collect::<Vec<_>>().join(" ")
    }

    /// Gives a line for each `RUN` that was not cached.
    fn runs(&self, steps: &str) -> Vec<String> {
        self.files(steps);
        self.1.0.take()
    }
}

#[test]
fn copy_places_files_and_folders_as_docker_does() {
    let project = Project::new("mkdir -p d/e; echo 1 >a.txt; echo 2 >b.txt; echo 3 >d/e/f; ln -s e/f d/link");
    assert_eq!(project.files("COPY a.txt /x"), ["x 644 0:0 1"]);
    assert_eq!(project.files("WORKDIR /w\nCOPY d/link ../w"), ["w 755 0:0", "w/link 644 0:0 3"]);
    assert_eq!(
        project.files("COPY --chown=7:8 --chmod=600 *.txt none* x/"),
        ["x 755 7:8", "x/a.txt 600 7:8 1", "x/b.txt 600 7:8 2"]
    );
    assert_eq!(project.files("COPY d ."), ["e 755 0:0", "e/f 644 0:0 3", "link 777 0:0 -> e/f"]);
    assert_eq!(project.files("COPY --chown=ghost:9 a.txt /"), ["a.txt 644 0:9 1"]);
    let by_name = "COPY <<EOF /etc/passwd\napp:x:5:6::/:\nEOF\nUSER app\nWORKDIR w\nCOPY --chown=app a.txt .";
    assert_eq!(project.files(by_name)[2..], ["w 755 5:6", "w/a.txt 644 5:6 1"]);
}

#[test]
fn copy_goes_through_the_targets_links_and_never_out_of_the_context() {
    let project = Project::new(
        "mkdir -p one/usr/bin two/bin; ln -s usr/bin one/bin; echo x >two/bin/x; echo host >../outside
         ln -s ../outside up; ln -s $PWD/../outside absolute; echo s >secret; echo secret >.dockerignore",
    );
    assert_eq!(project.files("COPY one /\nCOPY two /").last().unwrap(), "usr/bin/x 644 0:0 x");
    assert!(project.files("COPY up absolute /").iter().all(|line| line.contains("-> ")));
    for source in ["../outside", "secret"] {
        let error = project.build(&format!("FROM scratch\nCOPY {source} /")).unwrap_err().to_string();
        assert!(error.starts_with("Dockerfile, line 2: ") && error.contains("not there"), "{error}");
    }
}

#[test]
fn add_unpacks_only_archives() {
    let project = Project::new("echo 1 >f; tar --owner=3 --group=4 -cf t f; gzip -k t; xz -k t; gzip -k f");
    for archive in ["t", "t.gz", "t.xz"] {
        assert_eq!(project.files(&format!("ADD {archive} /x")), ["x 755 0:0", "x/f 644 3:4 1"]);
    }
    assert!(project.files("ADD f.gz /")[0].starts_with("f.gz"));
    assert!(project.files("COPY t /")[0].starts_with("t "));
}

#[test]
fn variables_have_dockers_scopes() {
    let dockerfile = r#"ARG FROM=scratch OUTER=outer HIDDEN=hidden
        FROM unused AS unneeded
        COPY never /
        FROM $FROM AS first
        ARG OUTER GIVEN=default TARGETARCH
        ENV A=$OUTER,$HIDDEN,$GIVEN,$TARGETARCH B=old
        CMD dropped
        FROM first
        ARG B=arg
        ENV B=new C=$B PATH=/x:$PATH
        SHELL ["bash", "-c"]
        ENTRYPOINT go $A"#;
    let config = Project::new("").build(dockerfile).unwrap().1;
    assert_eq!(["A", "B", "C"].map(|name| &config.env[name]), ["outer,,given,amd64", "new", "arg"]);
    assert!(config.env["PATH"].starts_with("/x:/usr/local/sbin:") && config.cmd.is_empty());
    assert_eq!(config.entrypoint, ["bash", "-c", "go $A"]);
}

#[test]
fn steps_are_cached_by_content() {
    let project = Project::new("echo 1 >a; echo 2 >b; echo 3 >c");
    let dockerfile = "FROM scratch AS s\nCOPY a b /\nFROM scratch\nCOPY --from=s a /\nCOPY c /";
    let changes =
        [("", 3), ("touch a b c; echo >other", 0), ("echo 4 >c", 1), ("chmod +x b", 1), ("echo 5 >a", 3)];
    for (change, ran) in changes {
        project.sh(change);
        assert_eq!(project.build(dockerfile).unwrap().2, Tally { ran, cached: 3 - ran }, "{change}");
    }
    project.sh("for blob in ../cache/blob-*; do echo >>$blob; done");
    assert!(project.build(dockerfile).unwrap_err().to_string().contains("damaged"));
}

#[test]
fn the_later_of_an_env_and_an_arg_counts() {
    let project = Project::new("");
    let cases = [
        ("ENV V=1\nARG V=2", "V=2"),
        ("ARG V=3\nENV V=4", "V=4"),
        ("ENV V=5\nARG V", "V=5"),
        ("ENV GIVEN=6\nARG GIVEN", "GIVEN=given"),
        ("FROM scratch AS a\nENV V=7\nARG V=8 W=9\nFROM a", "V=7, W=9"),
        ("FROM scratch AS last\nARG TARGETSTAGE", "TARGETSTAGE=last"),
    ];
    for (steps, seen) in cases {
        assert_eq!(project.runs(&format!("{steps}\nRUN echo $V")), [seen], "{steps}");
    }
    assert_eq!(project.build("FROM scratch\nENV V=1\nARG V=2").unwrap().1.env["V"], "1");
}

#[test]
fn a_proxy_reaches_each_run_and_no_key() {
    let project = Project::new("");
    for proxy in ["one", "two"] {
        assert!(project.build_with("FROM scratch\nRUN a", ("HTTP_proxy", proxy)).unwrap().1.env.is_empty());
    }
    assert_eq!(project.1.0.take(), ["HTTP_PROXY=one, http_proxy=one"]);
}

#[test]
fn copy_keeps_parents_and_leaves_out_what_is_excluded() {
    let project = Project::new(
        "mkdir -p a/b/c d; touch r.md r.py a/x.py a/b/y.py a/b/y.md a/b/c/z.py d/w.md; ln -s a l",
    );
    let cases = [
        ("--parents a/b/y.py ./r.md /o", "o/a/b/y.py o/r.md"),
        ("--parents a/./b/c /", "b/c/z.py"),
        ("--parents **/*.md none* /", "a/b/y.md d/w.md r.md"),
        ("--parents a/./**/*.py /", "b/c/z.py b/y.py x.py"),
        ("--parents --exclude=a/b/c */b /", "a/b/y.md a/b/y.py"),
        ("--parents=false a/x.py /", "x.py"),
        ("--exclude=*.md --exclude=a . /", "d/w.md l r.py"),
        ("--exclude=**/*.py --exclude=!b/c/* a /", "b/c/z.py b/y.md"),
        ("--exclude=*.md r.* /", "r.py"),
    ];
    for (arguments, names) in cases {
        assert_eq!(project.names(&format!("COPY {arguments}")), names, "{arguments}");
    }
    let into_owned =
        project.files("COPY --chown=1 --chmod=700 d /a\nCOPY --parents --chmod=g+w,o= a/b/y.py /");
    assert_eq!(into_owned[..3], ["a 700 1:1", "a/b 770 0:0", "a/b/y.py 660 0:0"]);
    for (source, why) in [("a/none", "check its path"), ("l/x.py", "follows no link")] {
        let error =
            project.build(&format!("FROM scratch\nCOPY --parents {source} /")).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
    project.sh("echo changed >a/b/y.py");
    assert_eq!(project.build("FROM scratch\nCOPY --exclude=*.md --exclude=a . /").unwrap().2.ran, 0);
}

#[test]
fn onbuild_steps_run_once_in_the_next_stage() {
    let project = Project::new("echo 1 >a");
    let base = "# escape=`\nFROM scratch AS base\nONBUILD ARG GIVEN\nonbuild COPY <<EOF a /o/\n$GIVEN\nEOF\n\
        ONBUILD ENV N=${N}\\\n";
    assert!(project.build(base).unwrap().0.is_empty());
    let (files, config, _) = project.build(&format!("{base}FROM base AS child\nFROM child")).unwrap();
    assert_eq!(
        (&files[1..], &*config.env["N"]),
        (&["o/EOF 644 0:0 given", "o/a 644 0:0 1"].map(String::from)[..], "\\")
    );
    assert!(project.build(&format!("{base}FROM scratch\nCOPY --from=base / /")).unwrap().0.is_empty());

    let error = project.build("FROM scratch AS a\nONBUILD COPY b /\nFROM a").unwrap_err().to_string();
    assert!(error.starts_with("Dockerfile, line 3: its base's ONBUILD COPY b /: "), "{error}");
    let error = Recipe::read(&project.0.path().join("Dockerfile")).unwrap_err().to_string();
    assert!(error.starts_with("Dockerfile, line 2: a Recipe can't hold"), "{error}");
}

#[test]
fn mounts_get_dockers_defaults() {
    let project = Project::new("touch a");
    let cases = [
        ("target=.", "bind /w ro"),
        ("from=scratch", "bind /w ro"),
        ("src=a,target=../b,rw", "bind /b rw"),
        ("type=cache,target=c/", "cache /w/c 755 false /w/c rw"),
        ("type=cache,target=/c,id=i,mode=700,from=scratch,ro", "cache i 700 true /c ro"),
        ("type=tmpfs,target=/t,size=1k", "tmpfs 1024 /t rw"),
        ("type=secret,id=a/b", r#"secret a/b Some("/run/secrets/b") None"#),
        ("type=secret,target=.npmrc", r#"secret .npmrc Some("/w/.npmrc") None"#),
        ("type=secret,id=a,env=A", r#"secret a None Some("A")"#),
        ("type=ssh", ""),
    ];
    for (mount, given) in cases {
        assert_eq!(project.runs(&format!("WORKDIR /w\nRUN --mount={mount} a")), [given]);
    }
    for (mount, why) in
        [("target=.", "can't be /"), ("src=b,dst=b", "not there to mount"), ("type=ssh,required", "no SSH")]
    {
        let error = project.build(&format!("FROM scratch\nRUN --mount={mount} a")).unwrap_err().to_string();
        assert!(error.contains(why), "{error}");
    }
}

#[test]
fn a_run_is_cached_by_the_contents_of_what_it_binds() {
    let project = Project::new("mkdir d; echo 1 >d/a; echo 2 >b; echo 3 >c; echo d/hidden >.dockerignore");
    let steps =
        "FROM scratch AS s\nCOPY b c /\nFROM scratch\nRUN --mount=src=d,dst=/d --mount=from=s,src=b,dst=/b a";
    let changes = [
        ("", 1),
        ("touch d/a d/hidden other", 0),
        ("echo 4 >c", 0),
        ("echo 5 >b", 1),
        ("echo 6 >d/a", 1),
        ("touch d/new", 1),
    ];
    for (change, ran) in changes {
        project.sh(change);
        assert_eq!(project.runs(steps).len(), ran, "{change}");
    }
    assert_eq!(project.runs("RUN a").len() + project.runs("RUN --network=none a").len(), 2);
}
