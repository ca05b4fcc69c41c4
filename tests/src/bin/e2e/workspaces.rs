//! Workspaces: `--workspace`, and `workspace diff`, `apply` and `sync`.

use airlock_tests::{Cmd, Folder, Home, Sandbox, Terminal};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_project_goes_in_without_credentials_and_merges_back_over_newer_work).short(),
        test!(a_conflict_changes_nothing_and_a_branch_takes_the_work),
        test!(a_hostile_guest_reaches_no_git_folder_and_no_terminal),
        test!(sync_sends_newer_work_in_and_follows_forks_and_rollbacks),
        test!(worktrees_submodules_empty_repositories_and_plain_folders_work),
        test!(run_keeps_its_result_after_the_sandbox),
    ]
}

const GIT: &str =
    "export GIT_CONFIG_GLOBAL=/dev/null GIT_AUTHOR_NAME=a GIT_COMMITTER_NAME=a EMAIL=a@example.com; set -e";

/// A folder with a repository named `app`, in which `script` has run after the first commit.
fn project(script: &str) -> Folder {
    Folder::with(&format!(
        "{GIT}; git init -q -b main app; cd app; mkdir src; seq 20 >src/numbers; echo old >gone; echo true >tool
         echo '*.log' >.gitignore; git add .; git commit -qm first; {script}"
    ))
}

fn in_app(host: &Folder, script: &str) -> String {
    host.sh(&format!("{GIT}; cd app; {script}"))
}

fn create(host: &Folder, flags: &str) -> Sandbox {
    let home = Home::shared();
    Sandbox { id: host.inside(home.airlock("create --workspace").words(flags)).ok(), home }
}

fn stat(sandbox: &Sandbox) -> Vec<String> {
    let files = sandbox.airlock("workspace diff --json").json();
    let line = |file: &serde_json::Value| {
        format!("{} {}", file["status"].as_str().unwrap(), file["path"].as_str().unwrap())
    };
    files.as_array().unwrap().iter().map(line).collect()
}

fn a_project_goes_in_without_credentials_and_merges_back_over_newer_work() {
    let host = project(
        "echo KEY=hunter2 >.env; echo draft >notes; echo host >a.log; mkdir .venv; echo '*' >.venv/.gitignore; echo host >.venv/python
         git remote add origin https://me:hunter2@example.com/app; echo hunter2 >.git/hooks/pre-push
         echo hunter2 >stashed; git stash -qu -- stashed; chmod 600 src/numbers",
    );
    let home = Home::shared();
    let created =
        host.inside(home.airlock("create --workspace app")).fails(0, ".env: its name suggests credentials");
    let sandbox = Sandbox { id: created.text(), home };
    assert_eq!(
        sandbox.sh("pwd; git log --format=%s; git status --short; git fsck"),
        "/work\nfirst\n?? notes"
    );
    sandbox
        .exec("", "grep -r hunter2 . || git cat-file --batch-all-objects --batch | grep -a hunter2")
        .fails(1, "");
    assert_eq!(stat(&sandbox), [""; 0]);

    sandbox.sh(
        "sed -i 's/^2$/two/' src/numbers; rm gone; chmod +x tool; git commit -qam agent; rm -rf .git
         ln -s src/numbers link; printf '\\0\\377' >blob; mkdir -p new/deep .venv; echo 1 >new/deep/file; echo 1 >new/b.log
         echo '*' >.venv/.gitignore; echo guest >.venv/python; echo 'echo hi' >.envrc; touch notes",
    );
    let wanted = [
        "added .envrc",
        "added blob",
        "deleted gone",
        "added link",
        "added new/deep/file",
        "modified src/numbers",
        "modified tool",
    ];
    assert_eq!(stat(&sandbox), wanted);
    let patch = sandbox.airlock("workspace diff").fails(0, ".envrc: a shell's hook loads it").stdout;
    host.sh("cp -a app copy");
    host.inside(Cmd::new("git").words("-C copy apply")).input(patch).ok();

    let newer = "sed -i 's/^19$/nineteen/' src/numbers";
    in_app(&host, &format!("{newer}; git commit -qam newer; cd ../copy; {newer}"));
    assert!(sandbox.airlock("workspace apply").ok().starts_with("7 files changed in "));
    host.sh("diff -r --no-dereference -x .git app copy");
    let state = "git log -1 --format=%s; grep -c '[a-z]' src/numbers; stat -c %a src/numbers; ./tool; readlink link; cat .env .venv/python";
    assert_eq!(in_app(&host, state), "newer\n2\n600\nsrc/numbers\nKEY=hunter2\nhost");

    // More work on the same lines applies too, but only once it has been seen.
    sandbox.airlock("workspace diff").ok();
    sandbox.sh("sed -i 's/^two$/TWO/' src/numbers");
    sandbox.airlock("workspace apply").fails(125, "has changed since you saw its diff");
    sandbox.airlock("workspace diff --stat").ok();
    assert!(sandbox.airlock("workspace apply").ok().starts_with("1 file changed in "));
    assert_eq!(in_app(&host, "grep '[a-zA-Z]' src/numbers"), "TWO\nnineteen");

    // A later apply undoes nothing that its diff doesn't show, and brings back what the host has discarded.
    sandbox.sh("sed -i 's/^TWO$/2/; s/^9$/nine/' src/numbers; rm blob");
    in_app(&host, "git checkout -q tool");
    sandbox.airlock("workspace apply --exclude new").fails(0, "blob: it was applied earlier");
    assert_eq!(
        in_app(&host, "grep '[a-zA-Z]' src/numbers; ./tool; ls blob new/deep/file"),
        "nine\nnineteen\nblob\nnew/deep/file"
    );
}

fn a_conflict_changes_nothing_and_a_branch_takes_the_work() {
    let host = project("echo KEY=1 >.env");
    let sandbox = create(&host, "app");
    sandbox.sh("sed -i 's/^5$/guest/' src/numbers; echo new >added; rm gone; echo KEY=2 >.env");
    in_app(&host, "sed -i 's/^5$/host/' src/numbers; git commit -qam newer; echo dirty >tool");
    let state = "git status --short; git rev-parse HEAD; cat src/numbers .env; ls -A";
    let before = in_app(&host, state);
    let refused = sandbox.airlock("workspace apply").fails(125, "src/numbers: both changed it, near line 5");
    assert!(refused.stderr.contains(".env: both have a new file here"), "{}", refused.stderr);

    sandbox.airlock("workspace apply --branch main").fails(125, "the branch main exists");
    sandbox.airlock("workspace apply --branch a..b").fails(125, "can't be a branch's name");
    sandbox.airlock("workspace apply --branch agent --exclude .env").ok();
    assert_eq!(in_app(&host, state), before);
    let branch = "git fsck; git log -1 --format=%s agent^; git diff --name-status agent^ agent";
    assert_eq!(in_app(&host, branch), "first\nA\tadded\nD\tgone\nM\tsrc/numbers");

    sandbox.airlock("workspace apply --exclude .env --exclude src").ok();
    assert_eq!(in_app(&host, "cat added .env tool; test ! -e gone"), "new\nKEY=1\ndirty");
}

fn a_hostile_guest_reaches_no_git_folder_and_no_terminal() {
    let host = project("ln -s ../../tool .git/hooks/post-merge");
    let git_folder = "cd app/.git; find . -type f -exec cksum {} + | sort";
    let before = host.sh(git_folder);
    let sandbox = create(&host, "app");
    sandbox.sh(
        r#"evil="touch $PWD/ran"; mkdir -p .git/hooks sub/.git/hooks .GIT/hooks; git config core.fsmonitor "$evil"
           for dir in .git sub/.git .GIT; do echo "$evil" >$dir/hooks/pre-commit; done
           ln -s /etc/passwd out; ln -s ../.. src/up; ln -s .git/hooks hooks; mkfifo fifo; truncate -s 1G huge
           echo '* -diff' >.gitattributes; printf 'a\033[2Kb\rc\n' >"$(printf 'name\033[1A\n"x')"; echo false >tool; chmod 6777 tool"#,
    );
    let diff = sandbox.airlock("workspace diff").fails(0, "tool: git runs it as a hook");
    for path in [
        ".GIT: it could",
        "out: it is a link",
        "src/up: it is a link",
        "hooks: it is a link",
        "huge: it is over",
    ] {
        assert!(diff.stderr.contains(path), "{path}: {}", diff.stderr);
    }
    assert!(diff.text().contains("\n+false") && !(diff.text() + &diff.stderr).contains(['\x1b', '\r']));
    host.sh("cp -a app copy");
    host.inside(Cmd::new("git").words("-C copy apply")).input(diff.stdout).ok();
    Terminal::start(sandbox.airlock("workspace diff"), 60, 120).shows(r"+a\u{1b}[2Kb\rc");

    assert!(sandbox.airlock("workspace apply").ok().starts_with("3 files changed"));
    assert_eq!(host.sh(git_folder), before);
    host.sh("diff -r --no-dereference -x .git app copy; test -x app/tool -a ! -u app/tool");

    sandbox.sh("mkdir -p bare/objects bare/refs; touch bare/HEAD bare/config bare/objects/a bare/refs/a");
    sandbox.airlock("workspace apply").fails(125, "./bare: git would take this folder for a repository");
    // Without its index, the guest's every file is read.
    sandbox.sh("rm -r bare gone /var/lib/airlock-workspace");
    sandbox
        .airlock("workspace diff")
        .fails(0, "gone: it is gone, but may have moved to a file that is too large");
    sandbox.sh("rm huge");
    assert_eq!(
        stat(&sandbox),
        ["added .gitattributes", "deleted gone", "added name\\u{1b}[1A\\n\"x", "modified tool"]
    );
}

fn sync_sends_newer_work_in_and_follows_forks_and_rollbacks() {
    let host = project(":");
    let sandbox = create(&host, "app:/srv/app");
    sandbox.sh("sed -i 's/^2$/guest/' src/numbers; echo 1 >mine");
    let fork = Sandbox { id: sandbox.airlock("fork").ok(), home: sandbox.home.clone() };
    in_app(
        &host,
        "sed -i 's/^19$/host/' src/numbers; git rm -q gone; mkdir gone; echo 1 >gone/in; git add .; git commit -qm newer",
    );
    assert!(sandbox.airlock("workspace sync").ok().starts_with("3 files updated"));
    let state = "pwd; grep '[a-z]' src/numbers; git log -1 --format=%s; git status --short";
    assert_eq!(sandbox.sh(state), "/srv/app\nguest\nhost\nnewer\n M src/numbers\n?? mine");
    for one in [&sandbox, &fork] {
        assert_eq!(stat(one), ["added mine", "modified src/numbers"]);
    }
    let between = fork.airlock("workspace diff").arg(&sandbox.id).ok();
    assert!(between.contains("\n+host") && !between.contains("+guest"), "{between}");

    in_app(&host, "sed -i 's/^2$/clash/' src/numbers; echo 2 >gone/in");
    sandbox.airlock("workspace sync").fails(125, "src/numbers: both changed it, near line 2");
    assert_eq!(sandbox.sh("cat gone/in"), "1");
    // A guest that claims an older base still needs a new review.
    sandbox.sh("rm -r /var/lib/airlock-workspace");
    sandbox.airlock("workspace apply").fails(125, "has changed since you saw its diff");

    // The fork's disk is from before the sync, and so is its base.
    let checkpoint = fork.airlock("checkpoint").ok();
    sandbox.airlock("rollback").arg(&checkpoint).ok();
    sandbox.home.airlock("snapshot rm").arg(&checkpoint).ok();
    assert_eq!(stat(&sandbox), ["added mine", "modified src/numbers"]);
}

fn worktrees_submodules_empty_repositories_and_plain_folders_work() {
    let host = project(
        "git init -q ../lib; cd ../lib; echo 1 >code; git add .; git commit -qm lib; cd ../app
         local='git -c protocol.file.allow=always'; $local submodule -q add ../lib; git commit -qm second
         git worktree add -qb side ../tree; $local -C ../tree submodule -q update --init; git clone -q --depth 1 file://$PWD ../shallow
         git config uploadpack.allowFilter true; GIT_NO_LAZY_FETCH=0 git clone -q --filter=tree:0 file://$PWD ../treeless
         echo KEY=1 >../treeless/.env; git -C ../treeless add .env
         cd ..; git init -q empty; echo 1 >empty/draft; mkdir -p plain/cache; cd plain; echo cache >.gitignore; touch a b .env cache/c cache/d",
    );
    let run = |flags: &str, script: &str| {
        let run = Home::shared().airlock("run --workspace").words(flags).words("-- sh -ec").arg(script);
        host.inside(run).ok()
    };
    let tree = create(&host, "tree");
    assert_eq!(
        tree.sh(
            "git branch --show-current; git status --short; git -C lib log --format=%s; echo 2 >lib/code"
        ),
        "side\nlib"
    );
    tree.airlock("workspace apply --branch new").fails(125, "lib/code: it belongs to a submodule");
    tree.airlock("workspace apply").ok();
    assert_eq!(host.sh("cat tree/lib/code app/lib/code"), "2\n1");

    let empty = create(&host, "empty");
    empty.sh("git add .; git commit -qm first; echo 2 >draft");
    empty.airlock("workspace apply --branch agent").ok();
    assert_eq!(host.sh("cd empty; git show agent:draft; cat draft"), "2\n1");

    assert_eq!(run("shallow", "git log --format=%s; git status --short"), "second");
    let treeless = "git log --format=%s; git status --short; git cat-file --batch-all-objects --batch | grep -ac KEY= || :";
    assert_eq!(run("treeless --exclude .env", treeless), "second\n0");
    assert_eq!(run("app/src", "ls -A"), "numbers");
    assert_eq!(
        run("plain --exclude b --include .env --include cache/c", "find -type f | sort | xargs"),
        "./.env ./.gitignore ./a ./cache/c"
    );
    Home::shared().airlock("create --workspace /no/such").fails(125, "the workspace /no/such: No such file");
    Home::shared().airlock("create --workspace .:work").fails(125, "GUEST_DIR must be an absolute path");
}

fn run_keeps_its_result_after_the_sandbox() {
    let host = project(":");
    let home = Home::fresh();
    let run = |script: &str| host.inside(home.airlock("run --name job --workspace app -- sh -c").arg(script));
    run("true").fails(0, "the workspace is unchanged");
    assert_eq!(home.entries("workspaces"), [""; 0]);
    run("echo new >gone; exit 3").fails(3, "airlock workspace apply job");
    home.airlock("gc").ok();
    assert_eq!(
        home.airlock("workspace diff --stat job").ok(),
        "modified  gone  +1 -1\n1 file changed, +1 -1"
    );
    home.airlock("workspace apply job").ok();
    assert_eq!(in_app(&host, "cat gone"), "new");
    run("truncate -s 1G huge").fails(0, "so the sandbox is saved; `airlock fork ");
    let checkpoint = home.airlock("snapshot ls -q").ok();
    home.airlock("snapshot rm").arg(checkpoint).ok();
    home.airlock("workspace diff other").fails(125, "no sandbox");
}
