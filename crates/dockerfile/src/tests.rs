use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::*;

fn plan(text: &str, target: Option<&str>, args: &[(&str, &str)]) -> Result<Plan> {
    let args = args.iter().map(|&(name, value)| (name.into(), value.into())).collect();
    Dockerfile::parse(text)?.plan(target, &args)
}

/// The actions and the final settings of the target, on an empty image.
fn evaluate(text: &str, args: &[(&str, &str)]) -> Result<(Vec<Action>, Settings)> {
    let plan = plan(text, None, args)?;
    let stage = plan.stages.last().unwrap();
    let mut scope = Scope::new(&plan, stage, Settings::default())?;
    let actions = stage.steps.iter().map(|step| scope.apply(step)).collect::<Result<_>>()?;
    Ok((actions, scope.settings))
}

fn last(text: &str) -> Action {
    evaluate(&format!("FROM x\n{text}"), &[]).unwrap().0.pop().unwrap()
}

fn run(text: &str) -> Run {
    let Action::Run(run) = last(text) else { panic!("{text}") };
    run
}

const CLEAN: &str = "FROM x\nENV A=1 \\\n  B=2\nRUN a \\\n  && b\nCOPY <<EOF /f\none\ntwo\nEOF\n";

#[test]
fn untidy_files_mean_what_clean_ones_do() {
    let utf16: Vec<u8> =
        format!("\u{feff}{CLEAN}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let texts = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace("FROM", "from").replace("RUN", "  Run"),
        CLEAN.replace("\\\n", "\\ \t\n  # a comment \\\n\n"),
        CLEAN.trim_end().to_owned(),
        format!("# syntax=docker/dockerfile:1\n# escape=`\n{}", CLEAN.replace('\\', "`")),
        decode(&utf16).unwrap(),
        decode(&[b"# caf\xe9\n", CLEAN.as_bytes()].concat()).unwrap(),
    ];
    for text in texts {
        assert_eq!(evaluate(&text, &[]), evaluate(CLEAN, &[]), "{text:?}");
    }
    assert_eq!(decode(b"FROM x\nRUN caf\xe9").unwrap_err().line, Some(2));
}

#[test]
fn an_error_gives_its_line_before_anything_runs() {
    let cases = [
        ("RUNN x", "not an instruction"),
        ("COPY one", "a source and a destination"),
        ("ENV A=\"b", "`\"` is missing"),
        ("ENV A=b c", "not NAME=VALUE"),
        ("WORKDIR ${A", "`}` is missing"),
        ("RUN <<EOF\nx", "never ends"),
        ("RUN --mount=type=ssh x", "`ssh` is not supported"),
        ("RUN --mount=type=cache,taget=/x x", "`taget`"),
        ("RUN --network=host x", "--network=host"),
        ("COPY --checksum=a a b", "--checksum"),
        ("COPY --from=1 a b", "does not come before"),
        ("ADD https://example.test/a.git#main /", "Git"),
        ("COPY https://example.test/a /", "no URL"),
        ("SHELL bash", "JSON"),
        ("ONBUILD FROM x", "cannot follow ONBUILD"),
        ("ONBUILD RUNN x", "not an instruction"),
        ("FROM --platform=linux/arm64 x", "arm64"),
        ("FROM $UNSET", "names no image"),
        ("USER", "needs an argument"),
    ];
    for (text, problem) in cases {
        let error = plan(&format!("# one\nFROM x\nRUN a \\\n b\n{text}\n"), None, &[]).unwrap_err();
        assert!(error.line == Some(5) && error.problem.contains(problem), "{text}: {error}");
    }
}

#[test]
fn variables_expand_as_in_docker() {
    let cases = [
        (r#"$V-${V}x'$V'"$V \$V \a"\ \$"#, r"a.b.c-a.b.cx$Va.b.c $V \a $"),
        ("${E:-d}${E-d}${U-d}|${E:+s}${E+s}${U+s}|${U:-${V}}", "dd|s|a.b.c"),
        ("${V#*.},${V##*.},${V%.*},${V%%.*}", "b.c,c,a.b,a"),
        ("${V/./-},${V//./-},${V/b*}", "a-b.c,a-b-c,a."),
        ("$(x)$", "$(x)$"),
    ];
    for (word, value) in cases {
        assert_eq!(run(&format!("ENV V=a.b.c E=\nENV R={word}\nRUN x")).env["R"], value);
    }
    let error = evaluate("FROM x\nENV A=\"${U:?give it}\"", &[]).unwrap_err();
    assert_eq!(error.to_string(), "line 2: U: give it");
    assert!(evaluate(&format!("FROM x\nENV A=a\n{}", "ENV A=$A$A\n".repeat(64)), &[]).is_err());
}

#[test]
fn arguments_have_dockers_scopes_and_stay_out_of_the_template() {
    let text = "ARG G=global\nARG H=hidden\nFROM x\nARG G\nARG A=usual B=$A$H TARGETARCH\n\
                ENV E one two\nENV E=new OLD=$E\nARG E=arg\nRUN x";
    let given = [("A", "given"), ("STRAY", "1"), ("http_proxy", "p")];
    let (mut actions, mut settings) = evaluate(text, &given).unwrap();
    let Some(Action::Run(Run { mut env, proxies, .. })) = actions.pop() else { panic!() };
    env.remove("PATH");
    let pairs: Vec<_> = env.iter().map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(
        pairs,
        ["A=given", "B=given", "E=arg", "G=global", "OLD=one two", "TARGETARCH=amd64"]
    );
    assert_eq!(proxies, BTreeMap::from([("http_proxy".into(), "p".into())]));
    settings.defaults.env.remove("PATH");
    assert_eq!(Vec::from_iter(settings.defaults.env.keys()), ["E", "OLD"]);
    assert_eq!(plan(text, None, &given).unwrap().unused_args, ["STRAY"]);
}

#[test]
fn only_the_stages_that_the_target_needs_are_planned() {
    let text = "ARG TAG=1\nFROM node:$TAG AS Node\nFROM unused\nFROM node AS built\n\
                RUN --mount=from=tools,target=/t x\nFROM scratch\nCOPY --from=2 a b";
    let positions = |plan: &Plan| Vec::from_iter(plan.stages.iter().map(|stage| stage.position));
    let whole = plan(text, None, &[]).unwrap();
    assert_eq!(positions(&whole), [0, 2, 3]);
    assert_eq!(Vec::from_iter(whole.named), ["node:1", "tools"]);
    assert_eq!(positions(&plan(text, Some("node"), &[]).unwrap()), [0]);
    assert!(plan(text, Some("nod"), &[]).unwrap_err().hint.unwrap().contains("node, built"));
}

#[test]
fn each_form_of_run_gives_its_command() {
    assert_eq!(run("RUN echo $A").command, ["/bin/sh", "-c", "echo $A"]);
    assert_eq!(run(r#"RUN ["a", "<<b"]"#).command, ["a", "<<b"]);
    assert_eq!(run("SHELL [\"bash\", \"-ec\"]\nRUN [ -f x ]").command, ["bash", "-ec", "[ -f x ]"]);
    assert_eq!(run("RUN <<-'EOF'\n\ta\n# b\n\tEOF").command[2], "a\n# b\n");
    assert_eq!(
        run("RUN a <<A && b << B >f\n1\nA\n2\nB").command[2],
        "a <<A && b << B >f\n1\nA\n2\nB\n"
    );
    assert_eq!(run("RUN echo $(( 1 << n )) '<<A' <<<b").command.len(), 3);
    assert_eq!(run("RUN <<EOF\n#!/bin/awk -f\nEOF").script.unwrap(), "#!/bin/awk -f\n");
}

#[test]
fn a_destination_starts_at_the_working_directory() {
    for (words, wanted) in [("a b", "/w/b"), ("a .", "/w/"), ("a b ../c", "/c/"), ("a /", "/")] {
        let Action::Copy(copy) = last(&format!("WORKDIR /v\nWORKDIR ../w\nCOPY {words}")) else {
            panic!()
        };
        assert_eq!(copy.destination, wanted);
    }
}

#[test]
fn an_entrypoint_drops_only_an_inherited_cmd() {
    let cmd_after = |text: &str| {
        let plan = plan(text, None, &[]).unwrap();
        let mut inherited = Settings::default();
        inherited.defaults.cmd = vec!["old".into()];
        let mut scope = Scope::new(&plan, &plan.stages[0], inherited).unwrap();
        plan.stages[0].steps.iter().for_each(|step| drop(scope.apply(step)));
        scope.settings.defaults.cmd
    };
    assert_eq!(cmd_after("FROM x"), ["old"]);
    assert!(cmd_after("FROM x\nENTRYPOINT [\"e\"]").is_empty());
    assert_eq!(cmd_after("FROM x\nCMD [\"new\"]\nENTRYPOINT [\"e\"]"), ["new"]);
}

#[test]
fn a_large_value_cannot_be_multiplied_by_lines_words_or_stages() {
    let large = |keyword| format!("{keyword} A=x\n") + &format!("{keyword} A=$A$A\n").repeat(19);
    let many =
        |text: &str| (0..6000).map(|n| text.replace('#', &n.to_string())).collect::<String>();
    let env = format!("FROM x\n{}", large("ENV"));
    for text in [
        format!("{env}{}", many("ENV B#=$A\n")),
        format!("{env}ENV{}", many(" B#=$A")),
        format!("{env}COPY{} /", many(" $A")),
        format!("{}{}FROM x", large("ARG"), many("ARG B#=$A\n")),
    ] {
        let error = evaluate(&text, &[]).unwrap_err();
        assert!(error.problem.contains("over 16 MiB in all"), "{error}");
    }

    let (plan, settings) = (plan(&env, None, &[]).unwrap(), evaluate(&env, &[]).unwrap().1);
    let stages = std::iter::from_fn(|| Scope::new(&plan, &plan.stages[0], settings.clone()).ok());
    assert_eq!(stages.take(6000).count(), 31);
}

#[test]
fn the_last_matching_rule_of_a_dockerignore_decides() {
    let ignore = read_ignore_file(
        "\u{feff}*.md\r\n# x\n!README.md\n/a/*/tmp/ \n**/*.pyc\nd\n!d/e/keep\nf/**",
    );
    for path in ["x.md", "a/b/tmp", "a/b/tmp/c", "x.pyc", "a/b/x.pyc", "d", "d/e/x", "f/g"] {
        assert!(ignore.excludes(path), "{path}");
    }
    for path in ["README.md", "a/x.md", "a/tmp", "d/e/keep", "d/e/keep/x", "dd", "# x", "f"] {
        assert!(!ignore.excludes(path), "{path}");
    }
    assert!(ignore.may_include_under("d") && !ignore.may_include_under("a/b/tmp"));
}

fn fragments() -> impl Strategy<Value = String> {
    let pieces = "\nRUN |\nCOPY |\nENV |\nARG |\nFROM |\nWORKDIR |--mount=|--from=|target=|<<|<<-|A|\
                  \nA\n|${|${A|}|:-|#|%|/|*|[|]|\"|'|\\|\\\n|=|,| |é|\r|$";
    let piece = proptest::sample::select(pieces.split('|').collect::<Vec<_>>());
    proptest::collection::vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(Config {
        cases: 3000,
        rng_seed: RngSeed::Fixed(6),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_text_gives_a_meaning_or_one_of_its_lines(text in fragments()) {
        let text = format!("FROM x\nENV A=aé\nENV B={text}");
        if let Err(error) = evaluate(&text, &[]) {
            prop_assert!((1..=text.lines().count()).contains(&error.line.unwrap()));
        }
        read_ignore_file(&text).excludes("a/é/A");
    }
}
