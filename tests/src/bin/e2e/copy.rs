//! `cp`. In these commands `@` stands for `ID:`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use airlock_tests::{Folder, Sandbox, Terminal, noise, tar_of};

use crate::files::ODD_NAMES;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_tree_keeps_its_modes_times_and_links_both_ways).short(),
        test!(destinations_follow_dockers_rules_both_ways),
        test!(sandboxes_copy_to_each_other_and_excluded_files_stay_behind),
        test!(odd_names_round_trip),
        test!(tar_streams_go_in_and_out_and_a_cut_one_changes_nothing),
        test!(the_copying_user_owns_the_files_and_needs_permission),
        test!(a_guests_links_never_lead_outside_the_destination),
        test!(a_link_left_as_the_destination_is_not_followed),
        test!(ten_thousand_files_go_as_one_stream).slow(),
        test!(progress_shows_only_on_a_terminal),
    ]
}

fn a_tree_keeps_its_modes_times_and_links_both_ways() {
    let sandbox = Sandbox::create("");
    let host = Folder::with(
        "umask 022; mkdir -p tree/empty tree/shut; cd tree; echo hi > shut/tool; : > blank; ln blank twin; ln -s shut/tool link
         chmod 751 shut/tool; chmod 555 shut; chmod 700 empty; find . -exec touch -hd @1000000000 {} +",
    );
    let describe = r"find . -type d -printf '%p %m %Ts\n' -o -type l -printf '%p -> %l\n' -o -printf '%p %m %Ts %n %s\n' | LC_ALL=C sort";
    let wanted = [
        ". 755 1000000000",
        "./blank 644 1000000000 2 0",
        "./empty 700 1000000000",
        "./link -> shut/tool",
        "./shut 555 1000000000",
        "./shut/tool 751 1000000000 1 3",
        "./twin 644 1000000000 2 0",
    ];
    host.inside(sandbox.cp("tree @/tree")).ok();
    assert_eq!(sandbox.exec("-w /tree", describe).ok(), wanted.join("\n"));
    host.inside(sandbox.cp("@/tree back")).ok();
    assert_eq!(host.sh(&format!("cd back; {describe}; chmod -R u+w ..")), wanted.join("\n"));
}

fn destinations_follow_dockers_rules_both_ways() {
    let sandbox = Sandbox::create("");
    let set_up = "mkdir -p from/dir to/into to/flat; echo 1 > from/file; echo 2 > from/dir/in; ln -s file from/link; echo 0 > to/old";
    let host = Folder::with(set_up);
    sandbox.sh(set_up);
    for (from, to) in [("from", "@to"), ("@from", "to")] {
        let cp = |flags, source, destination| {
            host.inside(sandbox.cp(&format!("{flags} {from}/{source} {to}/{destination}")))
        };
        for (source, destination) in [
            ("file", "new"),
            ("file", "old"),
            ("file", "into"),
            ("dir", "into"),
            ("dir", "fresh"),
            ("dir/.", "flat"),
            ("link", "link"),
        ] {
            cp("", source, destination).ok();
        }
        cp("-L", "link", "followed").ok();
        for (source, destination) in [("file", "missing/"), ("file", "missing/file"), ("dir", "old")] {
            cp("", source, destination).fails(125, "");
        }
        cp("", "nonesuch", "new").fails(125, "No such file");
    }
    let describe = "cd to; readlink link; grep -r . . | LC_ALL=C sort";
    let wanted =
        "file\n./flat/in:2\n./followed:1\n./fresh/in:2\n./into/dir/in:2\n./into/file:1\n./new:1\n./old:1";
    assert_eq!([sandbox.sh(describe), host.sh(describe)], [wanted; 2]);
    host.inside(sandbox.cp("from to")).fails(125, "");
}

fn sandboxes_copy_to_each_other_and_excluded_files_stay_behind() {
    let [one, other] = [(); 2].map(|()| Sandbox::create(""));
    let host = Folder::with(
        "mkdir -p app/.git app/src app/cache; cd app; touch .git/config .env src/a src/a.o cache/b; ln -s src/a link",
    );
    let list = |folder: &str| format!("cd {folder}; find ! -type d | LC_ALL=C sort | xargs");
    host.inside(one.cp("--exclude .env --exclude /cache app @/app")).ok();
    assert_eq!(one.sh(&list("/app")), "./.git/config ./link ./src/a ./src/a.o");
    one.cp(&format!("--exclude *.o @/app {}:/copy", other.id)).ok();
    assert_eq!(other.sh(&list("/copy")), "./.git/config ./link ./src/a");
    one.cp(&format!("@/missing {}:/copy", other.id)).fails(125, "/missing: No such file");

    assert_eq!(host.inside(other.cp("--exclude .git @/copy safe")).fails(0, "").stderr, "");
    assert_eq!(host.sh(&list("safe")), "./link ./src/a");
    host.inside(other.cp("@/copy whole")).fails(0, "wrote into a git folder (copy/.git)");
    other.sh("ln /copy/src/a /copy/twin");
    host.inside(other.cp("--exclude src @/copy linked")).fails(125, "copy/twin is a hard link to copy/src/a");
    host.sh("git init -q --bare bare");
    host.inside(other.cp("@/copy/src/a bare/hooks")).fails(0, "wrote into a git folder");
    other.cp("- @/missing").input(tar_of("file", b"text")).fails(125, "the sandbox has no folder /missing");
}

fn odd_names_round_trip() {
    let sandbox = Sandbox::create("");
    let host = Folder::with("mkdir tree single");
    for name in ODD_NAMES.into_iter().chain([&[b'n'; 255][..]]) {
        fs::write(host.join("tree").join(OsStr::from_bytes(name)), name).unwrap();
    }
    host.inside(sandbox.cp("tree @/tree")).ok();
    host.inside(sandbox.cp("@/tree back")).ok();
    for entry in fs::read_dir(host.join("tree")).unwrap() {
        let source = [sandbox.id.as_bytes(), b":/tree/", entry.unwrap().file_name().as_bytes()].concat();
        sandbox.cp("").arg(OsStr::from_bytes(&source)).arg(host.join("single")).ok();
    }
    host.sh("diff -r tree back && diff -r tree single");
}

fn tar_streams_go_in_and_out_and_a_cut_one_changes_nothing() {
    let sandbox = Sandbox::create("");
    sandbox.sh("mkdir /folder");
    sandbox.cp("- @/folder").input(tar_of("file", b"old")).ok();

    let half = &tar_of("file", &noise(1, 6 << 20))[..3 << 20];
    sandbox.cp("- @/folder").input(half).fails(125, "");
    sandbox.cp("- @/folder").input("not a tar stream\n".repeat(100)).fails(125, "");
    let mut killed = sandbox.cp("- @/folder").start();
    killed.send(half);
    drop(killed);
    sandbox.until(r#"test "$(ls -A /folder)" = file"#);

    let host = Folder::with("");
    fs::write(host.join("out.tar"), sandbox.cp("@/folder -").fails(0, "").stdout).unwrap();
    assert_eq!(host.sh("tar -xf out.tar; cat folder/file"), "old");
}

fn the_copying_user_owns_the_files_and_needs_permission() {
    let sandbox = Sandbox::create("");
    let host = Folder::with("mkdir tree; echo hi > tree/file");
    host.inside(sandbox.cp("-u user tree @.")).ok();
    assert_eq!(sandbox.sh("cd /home/user; stat -c %U:%G tree tree/file"), "user:user\nuser:user");
    host.inside(sandbox.cp("-u user tree @/etc")).fails(125, "Permission denied");
    host.inside(sandbox.cp("-u user @/etc/shadow .")).fails(125, "Permission denied");

    sandbox.sh("chown 1234 /home/user/tree/file");
    host.inside(sandbox.cp("@/home/user/tree/file back")).ok();
    assert_eq!(host.sh("stat -c %u back"), host.sh("id -u"));
}

fn a_guests_links_never_lead_outside_the_destination() {
    let sandbox = Sandbox::create("");
    let host = Folder::with("mkdir to outside; echo safe > outside/file");
    let describe = r"find outside -printf '%p %m %T@ %n\n'; cat outside/file; ls -A";
    let before = host.sh(describe);
    let outside = host.join("outside");
    for (name, target) in
        [("absolute", outside.to_str().unwrap()), ("relative", "../outside"), ("leaf", "../outside/file")]
    {
        // The first copy plants a link. The second has a folder or a file of the same name.
        let plant = r#"rm -rf /tree; mkdir /tree; ln -s "$TARGET" /tree/$NAME"#;
        sandbox.exec(&format!("-e TARGET -e NAME={name}"), plant).env("TARGET", target).ok();
        host.inside(sandbox.cp("@/tree/. to")).ok();
        assert_eq!(host.sh(&format!("readlink to/{name}")), target);

        let fill = if name == "leaf" { "echo evil > $n" } else { "mkdir $n; echo evil | tee $n/file $n/new" };
        sandbox.sh(&format!("cd /tree; n={name}; rm $n; {fill}; chmod 777 $n"));
        // It may refuse, or replace the link.
        host.inside(sandbox.cp("@/tree/. to")).run();
        assert_eq!(host.sh(describe), before, "{name}");
    }
    sandbox.sh("mkdir /tree/sub");
    host.inside(sandbox.cp("@/tree/sub/.. to")).ok();
    assert_eq!(host.sh(describe), before);
}

fn a_link_left_as_the_destination_is_not_followed() {
    let sandbox = Sandbox::create("");
    let host = Folder::with("mkdir outside; echo safe > outside/file");
    for (name, target) in [("a", "outside/file"), ("b", "outside")] {
        let cp = || host.inside(sandbox.cp(&format!("@/{name} {name}")));
        sandbox.sh(&format!("ln -s {target} /{name}"));
        cp().ok();
        sandbox.sh(&format!("rm /{name}; echo evil > /{name}"));
        cp().fails(125, "it is a link");
    }
    assert_eq!(host.sh("grep -r . outside"), "outside/file:safe");
    host.inside(sandbox.cp("@/a b/")).ok();
    assert_eq!(host.sh("ls outside"), "a\nfile");
}

fn ten_thousand_files_go_as_one_stream() {
    let sandbox = Sandbox::create("");
    let host = Folder::with("");
    for number in 0..10_000 {
        let folder = host.join(format!("tree/{}", number / 100));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join(number.to_string()), number.to_string()).unwrap();
    }
    host.inside(sandbox.cp("tree @/tree")).ok();
    host.inside(sandbox.cp("@/tree back")).ok();
    assert_eq!(host.sh("diff -r tree back && find back -type f | wc -l"), "10000");
}

fn progress_shows_only_on_a_terminal() {
    let sandbox = Sandbox::create("");
    let host = Folder::with("head -c 2M /dev/zero > file");
    let cp = |flags| sandbox.cp(flags).arg(host.join("file")).arg(format!("{}:/file", sandbox.id));
    assert_eq!(cp("").fails(0, "").stderr, "");
    let mut terminal = Terminal::start(cp(""), 24, 80);
    assert_eq!(terminal.finish(), Some(0));
    terminal.shows("MiB");
}
