//! `pull`, `start --image` and `template`.

use std::fs;

use aenv_harness::{Image, Layer, Registry, Server, output_of};
use serde_json::json;

use super::mock::Mock;
use super::terminal::Terminal;
use super::{Cli, fails};

#[tokio::test]
async fn an_image_is_pulled_from_a_relative_path_or_started_from_a_registry() {
    let server = Server::start().await;
    let here = tempfile::tempdir().unwrap();
    let image = Image::tiny().and(Layer::default().file("hello", 0o644, "from the image"));
    let layout = image.write(&here.path().join("app"));

    let mut pull = server.aenv(&["pull", "oci:app", "--name", "app", "--memory", "192"]);
    pull.current_dir(&here);
    let mut terminal = Terminal::with(pull);
    assert!(terminal.shows("the template `app` is ready").await.contains("converted   [====="));
    assert_eq!(terminal.exit_code().await, Some(0));
    let newest = &server.json(&["template", "list"])[0];
    assert_eq!((&newest["aliases"], &newest["memoryMB"]), (&json!(["app"]), &json!(192)));
    server.ok(&["template", "rm", "app"]);

    let registry = Registry::start().await;
    let reference = registry.push(&layout, "team/app:1.0");
    let start = ["start", "--image", &reference, "--memory", "192", "--detach"];
    let id = server.ok(&start);
    assert_eq!(server.ok(&["exec", &id, "cat", "/hello"]), "from the image");
    assert!(server.ok(&["template", "ls", "-o", "table"]).contains("\napp-1.0-"));
    server.fails(&["pull", &reference.replace("1.0", "2.0")], 1, "cannot pull");
    drop(registry);
    assert_ne!(output_of(&mut server.aenv(&start)).trim(), id);

    fails(server.aenv(&["pull", "oci:absent"]).current_dir(&here), 1, "absent");
    server.fails(&["pull", "Not An Image"], 1, "hint: write [HOST/]NAME");
    server.fails(&["pull", &layout, "--name", "a b"], 1, "cannot be a name");
    fs::create_dir(server.dir().join("docker")).unwrap();
    fs::write(server.dir().join("docker/config.json"), "{").unwrap();
    server.fails(&["pull", &reference], 1, "is not a Docker configuration");
}

#[test]
fn a_pull_carries_dockers_login_for_that_registry_alone() {
    let (template, build) = (aenv_types::TemplateId::random(), aenv_types::BuildId::random());
    let done = json!({"event": "done", "template": template, "build": build, "name": "app"});
    let mock = Mock::start(move |_| done.clone());
    let logins = json!({"auths": {"private.test": {"username": "me", "password": "hush"}}});
    fs::create_dir(mock.home.path().join(".docker")).unwrap();
    fs::write(mock.home.path().join(".docker/config.json"), logins.to_string()).unwrap();

    assert_eq!(mock.ok(&["pull", "private.test/app", "--name", "app"]), "app");
    mock.ok(&["pull", "public.test/app", "--name", "app"]);

    let carried: Vec<_> = mock.requests().iter().map(|request| request.contains("hush")).collect();
    assert_eq!(carried, [true, false]);
}
