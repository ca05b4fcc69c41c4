//! Recipes without `RUN`, which need no sandbox. The end-to-end tests have the rest.

use std::fs;
use std::io::{Read, Write};
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::*;
use crate::tree::{Files, Kind, Tree};
use crate::{Config, Error, Host, Recipe, Run, Sources, Template};

struct NoSandbox;

impl Host for NoSandbox {
    fn progress(&self, _: &str) {}

    fn stopped(&self) -> bool {
        false
    }

    fn template(&self, name: &str) -> Result<Option<Template>, Error> {
        Err(Error::Host(format!("{name} was looked up")))
    }

    fn run(&self, _: &Run, _: &Path, _: &mut dyn Write) -> Result<(), Error> {
        Err(Error::Host("a RUN was reached".into()))
    }
}

/// Holds a context and a cache.
struct Project(TempDir);

impl Project {
    fn new(script: &str) -> Self {
        let project = Self(TempDir::new().unwrap());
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
        let folder = self.0.path();
        fs::write(folder.join("Dockerfile"), dockerfile).unwrap();
        let builder = Builder::new(&NoSandbox, Sources::default(), &folder.join("cache"), folder)?;
        let args = [("GIVEN".into(), "given".into())].into();
        let inputs = Inputs { context: folder.join("context"), args, ..Inputs::default() };
        let mut rootfs = builder.recipe(&Recipe::read(&folder.join("Dockerfile"))?, &inputs)?;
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
        RUN never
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
    assert_eq!(["A", "B", "C"].map(|name| &config.env[name]), ["outer,,given,amd64", "new", "old"]);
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
