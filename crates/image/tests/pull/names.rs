//! How images are named.

use std::path::Path;

use aenv_image::Source;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::fixture::assert_says;

#[test]
fn short_names_mean_what_they_mean_to_docker() {
    let pinned = format!("a.test/b@sha256:{}", "0".repeat(64));
    for (short, full, registry) in [
        ("ubuntu", "docker.io/library/ubuntu:latest", "docker.io"),
        ("python:3.12-slim", "docker.io/library/python:3.12-slim", "docker.io"),
        ("team/a__b--c", "docker.io/team/a__b--c:latest", "docker.io"),
        ("docker://index.docker.io/alpine", "docker.io/library/alpine:latest", "docker.io"),
        ("localhost/app", "localhost/app:latest", "localhost"),
        ("host:5000/a/b:v1", "host:5000/a/b:v1", "host:5000"),
        ("[::1]:5000/app", "[::1]:5000/app:latest", "[::1]:5000"),
        (&pinned, &pinned, "a.test"),
    ] {
        let source: Source = short.parse().unwrap();
        assert_eq!((&source.to_string()[..], source.registry()), (full, Some(registry)));
    }
}

#[test]
fn a_bad_name_is_refused_with_the_rule_that_it_breaks() {
    for (name, words) in [
        ("", "lower-case"),
        ("Ubuntu", "lower-case"),
        ("a.test/../b", "lower-case"),
        ("a.test/b?c", "lower-case"),
        ("app:", "a tag is"),
        ("app@sha256:abc", "a digest is"),
        ("a.test:99999/b", "host name"),
        ("https://a.test/b", "URL scheme"),
        ("oci:", "path is empty"),
    ] {
        assert_says(name.parse::<Source>(), words);
    }
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn what_parses_prints_as_itself_from_any_directory(
        text in r"(oci:|docker-archive:|)[ab1./:\\_é-]{1,8}",
        cwd in r"/[a:\\ ]{1,4}",
    ) {
        if let Ok(source) = text.parse::<Source>() {
            let source = source.absolute(Path::new(&cwd));
            prop_assert_eq!(source.to_string().parse(), Ok(source));
        }
    }
}
