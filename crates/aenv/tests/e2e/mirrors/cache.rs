//! The cache that Compose and the chart start, under a real nginx.

use std::fs::{self, File};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use aenv_harness::{Background, Seed, Server, Shell, eventually, isolate};
use futures_util::future::join_all;
use serde_json::json;

const CONFIG: &str = include_str!("../../../../../deploy/helm/aenv/files/cache.conf.template");
const FLAGS: [&str; 3] = [
    "--apt-proxy=http://localhost:3142",
    "--python-index=http://localhost:3143/simple",
    "--npm-registry=http://localhost:3144",
];

async fn serving(command: &mut Command, port: u16) -> Background {
    let process = Background::spawn(command);
    eventually("it listens", async || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    process
}

/// The upstream logs to `asked` in `dir`.
async fn upstream_and_cache(dir: &Path) -> [Background; 2] {
    isolate();
    fs::set_permissions(dir, fs::Permissions::from_mode(0o755)).unwrap();
    let mut upstream = Command::new("python3");
    upstream.args(["-c", include_str!("upstream.py")]).current_dir(dir).stderr(Stdio::null());
    let upstream = serving(upstream.stdout(File::create(dir.join("asked")).unwrap()), 80).await;
    let here = dir.display().to_string();
    let config = [
        ("/var/cache/nginx/packages", &*format!("{here}/cache")),
        ("${CACHE_SIZE}", "1g"),
        ("${NGINX_LOCAL_RESOLVERS}", "127.0.0.1"),
        ("${APT_HOSTS}", "127.0.0.2"),
        ("${PYTHON_UPSTREAM}", "http://127.0.0.2"),
        ("${PYTHON_FILES_UPSTREAM}", "http://127.0.0.3"),
        ("${NPM_UPSTREAM}", "http://127.0.0.2/npm"),
    ]
    .iter()
    .fold(CONFIG.to_owned(), |text, (name, value)| text.replace(name, value));
    let around =
        format!("daemon off; master_process off; pid {here}/pid; error_log stderr; events {{}}");
    fs::write(dir.join("nginx.conf"), format!("{around} http {{ {config} }}")).unwrap();
    let mut nginx = Command::new("nginx");
    [upstream, serving(nginx.args(["-e", "stderr", "-c"]).arg(dir.join("nginx.conf")), 3142).await]
}

#[tokio::test]
#[ignore = "long: it takes minutes under emulation"]
async fn sixteen_sandboxes_with_no_internet_install_what_upstream_serves_once() {
    let dir = tempfile::tempdir().unwrap();
    let _servers = upstream_and_cache(dir.path()).await;
    let server = Server::with(Seed::Base, &FLAGS).await;
    let offline = async || server.sandbox_with(json!({"allow_internet_access": false})).await;
    let install = async |_| {
        let script = "pip install -q --disable-pip-version-check --timeout 600 greeting && python -m greeting";
        offline().await.sh(script).await
    };
    assert_eq!(join_all((0..16).map(install)).await, ["from pip"; 16]);
    let asked = fs::read_to_string(dir.path().join("asked")).unwrap();
    // The server's own probe of the index asks for this page.
    let asked = asked.replace("/simple/pip/\n", "");
    assert_eq!(asked, "/simple/greeting/\n/packages/greeting-1.0-py3-none-any.whl\n");

    let sandbox = offline().await;
    let isolated =
        "pip --isolated install -q --disable-pip-version-check greeting && python -m greeting";
    assert_eq!(sandbox.sh(isolated).await, "from pip");
    assert_eq!(sandbox.sh("echo $UV_INDEX_URL").await, "http://169.254.0.24:3143/simple");
    let npm = "sudo npm install --silent --no-audit greeting && cat node_modules/greeting/said";
    assert_eq!(sandbox.sh(npm).await, "from npm");
    let source = |host| {
        format!(
            "echo 'deb [trusted=yes] http://{host}/debian ./' | sudo tee /etc/apt/sources.list >&2"
        )
    };
    let apt = "sudo apt-get -qq update && sudo apt-get -qqy install greeting >&2 && cat /opt/said";
    assert_eq!(sandbox.sh(&format!("{} && {apt}", source("127.0.0.2"))).await, "from apt");
    let elsewhere =
        sandbox.sh(&format!("{}; sudo apt-get update 2>&1 || true", source("127.0.0.3"))).await;
    assert!(elsewhere.contains("403"), "{elsewhere}");
}
