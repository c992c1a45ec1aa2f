//! Volumes, through the API and from guests.

use std::time::{Duration, Instant};

use aenv_client::{Command, Event, Method, Sandbox, StatusCode};
use aenv_harness::{Image, Layer, Server, Shell, eventually};
use serde_json::{Value, json};

use crate::replies::AsJson;

struct Volume {
    id: String,
    url: String,
    token: String,
}

impl Volume {
    async fn create(server: &Server, name: &str) -> Self {
        let body = json!({"name": name});
        let (status, made) = server.request(Method::POST, "/volumes", Some(&body)).await.unwrap();
        assert_eq!(status, StatusCode::CREATED);
        assert_eq!(made["domain"], server.info().await.unwrap().domain);
        let [id, token] = ["volumeID", "token"].map(|key| made[key].as_str().unwrap().to_owned());
        Self { url: format!("{}/volumecontent/{id}", server.url()), id, token }
    }

    async fn call(&self, method: Method, route: &str, body: &str) -> (u16, String) {
        let request = crate::http().request(method, format!("{}/{route}", self.url));
        let reply = request.bearer_auth(&self.token).body(body.to_owned()).send().await.unwrap();
        (reply.status().as_u16(), reply.text().await.unwrap())
    }

    async fn write(&self, path: &str, text: &str) {
        let route = format!("file?path={path}&force=true");
        assert_eq!(self.call(Method::PUT, &route, text).await.0, 201);
    }

    async fn read(&self, path: &str) -> String {
        self.call(Method::GET, &format!("file?path={path}"), "").await.1
    }

    async fn delete(&self, server: &Server) -> Result<(), aenv_client::Error> {
        server.request(Method::DELETE, &format!("/volumes/{}", self.id), None).await.map(drop)
    }
}

fn mounting(name: &str, path: &str) -> Value {
    json!({"volumeMounts": [{"name": name, "path": path}], "timeout": 3600})
}

async fn start(sandbox: &Sandbox, script: &str) {
    let mut process = sandbox.start(&Command::shell(script)).await.unwrap();
    assert!(matches!(process.next().await.unwrap(), Event::Stdout(_)));
}

#[tokio::test]
async fn files_are_reached_with_their_volumes_token_alone() {
    let server = Server::start().await;
    let (volume, other) = (Volume::create(&server, "a").await, Volume::create(&server, "b").await);
    for (name, status) in [("a", 409), ("", 400), ("../a", 400)] {
        let refused = server.request(Method::POST, "/volumes", Some(&json!({"name": name}))).await;
        assert_eq!(refused.unwrap_err().status().unwrap(), status, "{name}");
    }
    volume.write("/dir/file", "text").await;
    for token in [other.token, server.key()] {
        let stranger = Volume { token, id: volume.id.clone(), url: volume.url.clone() };
        assert_eq!(stranger.call(Method::GET, "file?path=/dir/file", "").await.0, 401);
    }
    for (method, route, status) in [
        (Method::PUT, "file?path=/dir/file", 409),
        (Method::PUT, "file?path=/missing/file", 404),
        (Method::PUT, "file?path=/new&mode=65535", 400),
        (Method::GET, "file?path=/../key", 400),
        (Method::POST, "dir?path=/dir", 409),
        (Method::DELETE, "path?path=/", 400),
    ] {
        assert_eq!(volume.call(method, route, "").await.0, status, "{route}");
    }
    let listed = volume.call(Method::GET, "dir?path=/&depth=2", "").await.1;
    let listed: Vec<Value> = serde_json::from_str(&listed).unwrap();
    assert_eq!(
        listed.iter().map(|entry| &entry["path"]).collect::<Vec<_>>(),
        ["/dir", "/dir/file"]
    );

    volume.delete(&server).await.unwrap();
    assert_eq!(volume.call(Method::GET, "path?path=/", "").await.0, 404);
    assert!(!server.dir().join("private/volumes").join(&volume.id).exists());
}

#[tokio::test]
async fn a_bad_mount_is_refused_and_leaves_nothing() {
    let server = Server::start().await;
    let volume = Volume::create(&server, "data").await;
    for (name, path, cause) in [
        ("missing", "/data", "does not exist"),
        ("data", "data", "not absolute"),
        ("data", "/proc/data", "overlaps /proc"),
        ("data", "/bin/busybox", "not a directory"),
    ] {
        let error = server.create("tiny", mounting(name, path)).await.unwrap_err();
        assert_eq!(error.status(), Some(StatusCode::BAD_REQUEST), "{error:?}");
        assert!(error.message().contains(cause), "{error:?}");
    }
    eventually("no guest is left", async || server.node_status().await.unwrap().guests.is_empty())
        .await;
    volume.delete(&server).await.unwrap();
}

#[tokio::test]
async fn an_ordinary_user_and_the_api_share_a_volume() {
    let server = Server::start().await;
    let extra = Layer::default().file("etc/passwd", 0o644, "user:x:1000:1000::/:/bin/sh\n");
    let extra = extra.program("usr/bin/flock", "/usr/bin/flock");
    server
        .pull_image(&Image::tiny().and(extra).config(json!({"User": "user"})), "app")
        .await
        .unwrap();
    let volume = Volume::create(&server, "data").await;
    let mut options = mounting("data", "/mnt/my data");
    options["allow_internet_access"] = false.into();
    let sandbox = server.create("app", options.clone()).await.unwrap();
    assert_eq!(sandbox.info().await.json().unwrap()["volumeMounts"], options["volumeMounts"]);
    let sh = async |script: &str| sandbox.sh(&format!("set -e; cd /mnt/my*; {script}")).await;

    sh("test ! -e note").await;
    volume.write("note", "one").await;
    assert_eq!(sh("cat note").await, "one");
    volume.write("note", "two").await;
    assert_eq!(sh("cat note; echo ' three' >> note").await, "two");
    assert_eq!(volume.read("note").await, "two three\n");
    start(&sandbox, "exec 3> '/mnt/my data/open'; printf held >&3; echo written; sleep 999").await;
    assert_eq!(volume.read("open").await, "held");

    sh("umask 002; mkdir d; cp /bin/busybox d/a; ln d/a d/b; ln -s b d/c; mv d e; cmp e/c /bin/busybox").await;
    assert_eq!(
        sh("mkfifo e/f; stat -c '%u %a %F' e e/f").await,
        "1000 775 directory\n1000 644 fifo"
    );
    assert_eq!(
        sh("touch -d @5 e/a; truncate -s 3 note; /usr/bin/flock note stat -c %Y e/b; cat note")
            .await,
        "5\ntwo"
    );
    sh("mkdir many; cd many; for n in $(seq 600); do : > a-name-that-fills-a-listing-$n; done")
        .await;
    assert_eq!(sh("ls many | wc -l; rm -r many e; ls").await, "600\nnote\nopen");

    volume.call(Method::PUT, "file?path=private&uid=0&mode=384", "hidden").await;
    for denied in ["cat private", "echo >> private", "chmod 666 private", "chown 0 note"] {
        sh(&format!("! ({denied})")).await;
    }
}

#[tokio::test]
async fn an_open_file_outlives_a_rename_a_pause_a_restart_and_a_fork() {
    let mut server = Server::start().await;
    let volume = Volume::create(&server, "data").await;
    let sandbox = server.sandbox_with(mounting("data", "/data")).await;
    let holder = "mkdir /data/a; mkfifo /say; exec 3>> /data/a/log 4<> /say; echo open
                  while read word <&4 && test $word != close; do printf $word >&3; done";
    start(&sandbox, holder).await;
    // Any call that ran twice would fail, and end the loop.
    let churn =
        "echo started; cd /data; while mkdir x && mv x y && rmdir y; do :; done; touch /failed";
    start(&sandbox, churn).await;
    sandbox.sh("mv /data/a /data/b; mv /data/b/log /data/b/moved").await;
    let say = async |sandbox: &Sandbox, word: &str| {
        sandbox.sh(&format!("echo {word} > /say")).await;
        eventually("it is written", async || volume.read("b/moved").await.ends_with(word)).await;
    };

    for word in ["1", "2", "3"] {
        sandbox.pause().await.unwrap();
        sandbox.resume().await.unwrap();
        let resumed = Instant::now();
        say(&sandbox, word).await;
        assert!(resumed.elapsed() < Duration::from_secs(15), "it waited for a timeout");
    }
    server.stop();
    server.restart().await;
    say(&sandbox, "4").await;
    sandbox.sh("test ! -e /failed").await;

    let child = sandbox.fork(1).await.unwrap().remove(0).unwrap();
    say(&child, "5").await;
    assert_eq!(volume.read("b/moved").await, "12345");
    // A guest trusts its cache of a file for as long as it has it open for writing.
    sandbox.sh("echo close > /say").await;
    eventually("the parent sees it", async || sandbox.sh("cat /data/b/moved").await == "12345")
        .await;

    sandbox.kill().await.unwrap();
    child.pause().await.unwrap();
    let error = volume.delete(&server).await.unwrap_err();
    assert_eq!(error.status(), Some(StatusCode::CONFLICT));
    assert!(error.message().contains(child.id()), "{error:?}");
    child.kill().await.unwrap();
    volume.delete(&server).await.unwrap();
}

#[tokio::test]
async fn after_a_rollback_a_fork_or_a_resume_an_open_file_is_seen_as_it_is_now() {
    let server = Server::start().await;
    let volume = Volume::create(&server, "data").await;
    let sandbox = server.sandbox_with(mounting("data", "/v")).await;
    let holder = "mkfifo /say /said; exec 4>> /v/log 5<> /say 6<> /said; echo open
                  while read word <&5; do echo $word >&4; echo >&6; done";
    start(&sandbox, holder).await;
    let say = async |sandbox: &Sandbox, word| {
        sandbox.sh(&format!("echo {word} > /say; read _ < /said; sync")).await
    };
    say(&sandbox, "one").await;
    let checkpoint = sandbox.checkpoint(&Default::default()).await.unwrap().id;
    say(&sandbox, "two").await;

    sandbox.roll_back(checkpoint.as_str()).await.unwrap();
    say(&sandbox, "three").await;
    assert_eq!(volume.read("log").await, "one\ntwo\nthree\n");

    let child = server
        .fork_checkpoint(checkpoint.as_str(), &Default::default())
        .await
        .unwrap()
        .remove(0)
        .unwrap();
    assert_eq!(child.sh("cat /v/log").await, "one\ntwo\nthree");

    sandbox.pause().await.unwrap();
    say(&child, "four").await;
    sandbox.resume().await.unwrap();
    say(&sandbox, "five").await;
    assert_eq!(volume.read("log").await, "one\ntwo\nthree\nfour\nfive\n");
}

#[tokio::test]
async fn a_busy_writer_overwrites_nothing_after_a_rollback_and_loses_nothing_in_a_pause() {
    let server = Server::start().await;
    let volume = Volume::create(&server, "data").await;
    let sandbox = server.sandbox_with(mounting("data", "/v")).await;
    start(
        &sandbox,
        "exec 4>> /v/log; echo open; n=0; while :; do n=$((n + 1)); echo $n >&4; done 2> /dev/null",
    )
    .await;
    let grown = async || {
        let before = volume.read("log").await;
        eventually("it writes on", async || volume.read("log").await.len() > before.len() + 200)
            .await;
        volume.read("log").await
    };
    for _ in 0..5 {
        grown().await;
        sandbox.pause().await.unwrap();
        sandbox.resume().await.unwrap();
    }
    let log = grown().await;
    assert!(log.lines().zip(1..).all(|(line, n)| line == n.to_string()), "{log}");

    let checkpoint = sandbox.checkpoint(&Default::default()).await.unwrap().id;
    for _ in 0..5 {
        let before = grown().await;
        sandbox.roll_back(checkpoint.as_str()).await.unwrap();
        let after = grown().await;
        assert!(after.starts_with(&before) && !after.contains('\0'), "{:?}", &after[log.len()..]);
    }
}

#[tokio::test]
async fn a_teams_quota_of_stored_bytes_counts_its_volumes_and_its_captures() {
    let server = Server::start().await;
    let (volume, team) = (Volume::create(&server, "data").await, "default".parse().unwrap());
    let sandbox = server.sandbox_with(mounting("data", "/v")).await;
    let stored = async || server.team(&team).await.unwrap().usage.stored_mib.unwrap();
    let limit = async |mib: u64| {
        crate::teams::set_team(&server, "default", json!({"quota": {"stored_mib": mib}})).await
    };
    limit(9999).await;
    eventually("its template is counted", async || stored().await > 0).await;
    let most = stored().await + 20;
    limit(most).await;

    let said = sandbox.sh("! dd if=/dev/zero of=/v/all bs=1M count=100 conv=fsync 2>&1").await;
    assert!(said.contains("quota exceeded"), "{said}");
    eventually("the volume is counted", async || stored().await >= most).await;
    assert!(stored().await < most + 10);
    assert_eq!(volume.call(Method::PUT, "file?path=/more", "text").await.0, 403);
    for refused in [
        sandbox.snapshot(None).await.unwrap_err(),
        server.create("tiny", json!({})).await.unwrap_err(),
    ] {
        assert_eq!(refused.error_code(), Some("over_quota"), "{refused:?}");
    }

    sandbox.sh("rm /v/all; yes | head -c 30000000 > /large").await;
    eventually("it has room again", async || stored().await < most).await;
    sandbox.pause().await.unwrap();
    eventually("the capture is counted", async || stored().await > most).await;
    sandbox.resume().await.unwrap();
    sandbox.kill().await.unwrap();
    eventually("it can start a sandbox", async || server.create("tiny", json!({})).await.is_ok())
        .await;
}

#[tokio::test]
async fn a_snapshot_leaves_its_volumes_out_and_a_boot_mounts_them_again() {
    let server = Server::start().await;
    let (old, new) = (Volume::create(&server, "old").await, Volume::create(&server, "new").await);
    old.write("name", "old").await;
    new.write("name", "new").await;
    let sandbox = server.sandbox_with(mounting("old", "/data")).await;
    // While the file's attributes are cached, the kernel reports the failure only at the sync.
    let holder = "mkfifo /go; exec 3>> /data/name; echo open; cat /go; \
                  echo more | dd conv=fsync >&3; echo $? > /status";
    start(&sandbox, holder).await;
    let snapshot = sandbox.snapshot(None).await.unwrap();

    let bare = server.create(&snapshot, json!({})).await.unwrap();
    assert_eq!(
        bare.sh("ls /data; : > /go; until test -s /status; do sleep 0.1; done; cat /status").await,
        "1"
    );
    let other = server.create(&snapshot, mounting("new", "/data")).await.unwrap();
    assert_eq!(other.sh("cat /data/name").await, "new");

    sandbox.request(Method::POST, "/pause", Some(&json!({"memory": false}))).await.unwrap();
    sandbox.resume().await.unwrap();
    assert_eq!(sandbox.sh("cat /data/name").await, "old");
}

#[tokio::test]
async fn a_write_larger_than_the_guests_dirty_limit_does_not_stall() {
    let server = Server::start().await;
    Volume::create(&server, "data").await;
    let sandbox = server.sandbox_with(mounting("data", "/data")).await;
    let began = Instant::now();
    sandbox.sh("dd if=/dev/zero of=/data/large bs=1M count=100").await;
    assert!(began.elapsed() < Duration::from_secs(28), "it waited for the default writeback");
}
