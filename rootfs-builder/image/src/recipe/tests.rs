use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::mount::{MountFlag, MountOptions, MountType};
use super::text::decode;
use super::*;
use crate::Error;

fn actions(file: impl AsRef<[u8]>) -> Vec<Action> {
    let stages = parse::dockerfile("Dockerfile", &decode(file.as_ref())).unwrap().recipe.stages;
    stages.into_iter().flat_map(|stage| stage.steps).map(|step| step.action).collect()
}

fn expand(word: &Word) -> String {
    word.expand(&|name| {
        [("A", "a b"), ("E", ""), ("P", "x/1.2.3*"), ("T", "cache")]
            .iter()
            .find(|(known, _)| *known == name)
            .map(|pair| pair.1)
    })
    .unwrap()
}

#[test]
fn untidy_files_give_the_same_steps() {
    let clean = "FROM x AS a\nRUN one && two\nENV A=1 B=2\nCOPY <<EOF /f\nline\nEOF\nCMD [\"a\", \"b\"]\n";
    let continued = clean.replace("&& ", "&& \\  \n  # a comment\n\n").replace("A=1 ", "A=1 \\\n#\n\t");
    let lower = clean.replace("FROM x AS", "from x as").replace("RUN", "  run").replace("ENV", "Env");
    let ticks = format!("# syntax=docker/dockerfile:1\n#escape = `\n{}", clean.replace("&& ", "&& `\n"));
    for text in [clean, &continued, &lower, &ticks] {
        let windows = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let wide: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [text.as_bytes(), text.trim_end().as_bytes(), windows.as_bytes(), &wide] {
            assert_eq!(actions(file), actions(clean), "{text}");
        }
    }
}

#[test]
fn words_are_unquoted_and_expanded() {
    let cases = [
        (r#"$A/${A}x'$A'"$A""#, "a b/a bx$Aa b"),
        (r#"\$A\ "\$A \n \" '"$"#, r#"$A $A \n " '$"#),
        ("${U:-d e}${E-no}${E:-${A:+set}}${U+no}${E+yes}", "d esetyes"),
        ("${P#*.} ${P##*.} ${P%.*} ${P%%.*} ${P#x?} ${U#a} ${P#[x]}", "2.3* 3* x/1.2 x/1 1.2.3*  x/1.2.3*"),
        (r"${P/./-} ${P//./} ${P/\//$A} ${P%\*} ${P/1*/}", "x/1-2.3* x/123* xa b1.2.3* x/1.2.3 x/"),
        (r"a$1b$@c$$d\", "abcd"),
    ];
    for (text, expanded) in cases {
        assert_eq!(expand(&Word::parse(text, '\\').unwrap()), expanded);
    }
    assert_eq!(expand(&Word::parse_text("'$A' \\$A \\n \"").unwrap()), "'a b' $A \\n \"");
    assert_eq!(expand(&Word::parse_text("a$$ $@").unwrap()), "a$$ $@");
    let long = "a".repeat(100_000);
    assert!(Word::parse("${A//a/$A}", '\\').unwrap().expand(&|_| Some(&long)).is_err());
    assert!(Word::parse("${E:?}", '\\').unwrap().expand(&|_| Some("")).is_err());
}

#[test]
fn env_takes_both_forms() {
    let pairs = |action| match action {
        Action::Env(pairs) => pairs.iter().map(|(name, value)| expand(name) + ":" + &expand(value)).collect(),
        _ => Vec::new(),
    };
    let found: Vec<_> =
        actions("FROM x\nENV A=\"1 2\" B= C=3\\ =4\nENV D  5 = 6").into_iter().flat_map(pairs).collect();
    assert_eq!(found, ["A:1 2", "B:", "C:3 =4", "D:5 = 6"]);
}

#[test]
fn heredocs_go_to_the_shell_whole() {
    let cases = [
        ("<<EOF\n# kept\na \\\nEOF", "# kept\na \\\n"),
        ("<<-EOF\n\ta\n\tEOF", "a\n"),
        ("cat <<'A' >a && cat << B\n1\nA\n2\nB", "cat <<'A' >a && cat << B\n1\nA\n2\nB"),
        ("echo '<<A' $((1 << 2)) $((1 << n)) <<<b", "echo '<<A' $((1 << 2)) $((1 << n)) <<<b"),
        ("[ -f a ]", "[ -f a ]"),
    ];
    for (text, script) in cases {
        assert_eq!(actions(format!("FROM x\nRUN {text}\n")), [Action::Run(Command::Shell(script.into()))]);
    }
}

#[test]
fn mounts_take_aliases_quotes_and_variables() {
    let options = |text: &str| {
        let file = parse::dockerfile("", &format!("FROM x\nRUN --mount={text} -- true")).unwrap();
        file.extras[&2].mounts[0].expand(&|word| Ok(expand(word))).unwrap()
    };
    let bind = MountOptions {
        target: "/a b".into(),
        source: "c,d".into(),
        read_only: Some(false),
        ..Default::default()
    };
    assert_eq!(options(r#"'target=/a b,"source=c,d",rw'"#), bind);
    assert_eq!(options(r#"TYPE=Bind,dst=/$A,\"src=c,d\",readonly=0"#), bind);
    let cache = options("type=$T,destination=c,id=${U:-i},sharing=locked,mode=0700,uid=1,gid=2");
    assert_eq!(
        (cache.kind, &*cache.id, &*cache.sharing, cache.mode, cache.uid, cache.gid),
        (MountType::Cache, "i", "locked", Some(0o700), Some(1), Some(2))
    );
    for (size, bytes) in [("7", 7), ("1.5k", 1536), ("2MB", 2 << 20), ("1GiB", 1 << 30)] {
        assert_eq!(options(&format!("type=tmpfs,target=/t,size={size}")).size, bytes);
    }
    assert!(MountFlag::parse("type=$A", '\\').unwrap().expand(&|word| Ok(expand(word))).is_err());
}

#[test]
fn refusals_name_their_line() {
    let cases = [
        ("ONBUILD from a", "FROM can't follow ONBUILD"),
        ("RUN \\\n --mount=type=nfs a", "type takes bind, cache, tmpfs, secret or ssh"),
        ("RUN --mount=type=secret,env=A a", "needs an id or a target"),
        ("RUN --mount=target=/a,uid=1 a", "type=bind takes no uid"),
        ("RUN --mount=target=/a,tagret=b a", "\"tagret\" is not an option"),
        ("RUN --mount=type=tmpfs,dst=/a,size=1x a", "a size such as"),
        ("RUN --mount=type=secret,id=a,src=b a", "not both"),
        ("RUN --mount type=cache a", "--mount needs a value"),
        ("RUN --network=bridge a", "default, none or host"),
        ("RUN --device=gpu a", "RUN --device is not supported"),
        ("ADD --parents a b", "ADD --parents is not supported"),
        ("COPY --parents=yes a b", "true or false"),
        ("CMD [\"a\", 1]", "only strings"),
        ("COPY a", "a destination"),
        ("RUN <<EOF\na", "never ends"),
        ("ENV A=\"b", "closing \""),
        ("ENV A=b c", "NAME=VALUE"),
        ("USER ${A:1:2}", "is not supported"),
        ("WORKDIR", "needs an argument"),
        ("SHELL bash", "JSON array"),
        ("FROM y AS A", "has this name"),
        ("FORM y", "FORM is not an instruction"),
    ];
    for (text, why) in cases {
        let error =
            parse::dockerfile("Dockerfile", &format!("FROM x AS a\n\n{text}\n")).unwrap_err().to_string();
        assert!(error.starts_with("Dockerfile, line 3: ") && error.contains(why), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_text_is_read_or_refused_at_one_of_its_lines(
        text in r#"FROM a\n((ONBUILD )?(RUN|COPY|ENV|ARG|FROM) ([ \n"'\\$={}:é#%/,a-]|<<|\$\{a|--mount=){0,12}\n){0,3}"#
    ) {
        if let Err(error) = parse::dockerfile("", &text) {
            let lines = 2..=text.lines().count();
            prop_assert!(matches!(error, Error::Line { line, .. } if lines.contains(&line)), "{error}");
        }
    }
}
