//! The container image, under runc, which Docker and Kubernetes run containers with.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_harness::storage::{SharedStore, point_at_minio, scratch};
use aenv_harness::{Postgres, binary, cache, output_of};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::programs::{Aenv, Service};
use super::{KEY, URL, VERSION, checkout, compose, forks, package, pulls_and_forks};

fn strings(list: &Value) -> impl Iterator<Item = String> {
    list.as_array().into_iter().flatten().map(|text| text.as_str().unwrap().to_owned())
}

/// The image, unpacked. Its containers share the test's network.
struct Unpacked(PathBuf);

impl Unpacked {
    fn build(dir: &Path) -> Self {
        let sh = |line: &str| output_of(Command::new("sh").args(["-ec", line]).current_dir(dir));
        output_of(Command::new(binary()).args(["bundle", "base"]).arg(cache()));
        // On a thread of its own, which may leave the network that the image's packages come from.
        let pack = || package(dir, &cache().join("images/base"));
        let release = std::thread::scope(|scope| scope.spawn(pack).join().unwrap());
        output_of(Command::new(checkout("scripts/image")).arg(&release));
        sh("cd dist && sha256sum --check SHA256SUMS");
        let archive = format!("docker-archive:dist/aenv-{VERSION}-image.tar:aenv:{VERSION}");
        sh(&format!(
            "skopeo copy --insecure-policy --dest-compress-level 1 {archive} oci:layout:aenv"
        ));
        sh("umoci unpack --image layout:aenv image && chmod 755 image");
        sh("echo 127.0.0.1 localhost gateway >image/rootfs/etc/hosts");
        sh("echo nameserver 127.0.0.1 >image/rootfs/etc/resolv.conf");
        Self(dir.to_owned())
    }

    fn runc(&self) -> Command {
        let mut command = Command::new("runc");
        command.arg("--root").arg(self.0.join("runc"));
        command
    }

    fn id(name: &str) -> String {
        format!("aenv-test-{}-{name}", std::process::id())
    }

    /// Runs a service of a Compose file as Docker would.
    fn run(&self, name: &str, service: &Value) -> Command {
        let config = fs::read(self.0.join("image/config.json")).unwrap();
        let mut config: Value = serde_json::from_slice(&config).unwrap();
        let process = &mut config["process"];
        if service["entrypoint"].is_array() {
            process["args"] = service["entrypoint"].clone();
        } else if service["command"].is_array() {
            process["args"] =
                strings(&process["args"]).take(1).chain(strings(&service["command"])).collect();
        }
        let variables = service["environment"].as_object().into_iter().flatten();
        let variables =
            variables.map(|(name, value)| format!("{name}={}", value.as_str().unwrap()));
        // No device for KVM is passed in.
        process["env"] = strings(&process["env"])
            .chain(variables)
            .chain((service["privileged"] == true).then(|| "AENV_RUNTIME=emulated".into()))
            .collect();
        let user: u32 = service["user"]
            .as_str()
            .map_or(0, |user| user.split(':').next().unwrap().parse().unwrap());
        process["user"] = json!({"uid": user, "gid": user});
        (process["terminal"], process["rlimits"], process["capabilities"]) =
            (json!(false), json!([]), json!({}));

        config["hostname"] = json!(name);
        config["root"] =
            json!({"path": self.0.join("image/rootfs"), "readonly": service["read_only"] == true});
        config["linux"]["namespaces"]
            .as_array_mut()
            .unwrap()
            .retain(|kind| kind["type"] != "network");
        let bundle = self.0.join(name);
        fs::create_dir_all(bundle.join("data")).unwrap();
        if service["privileged"] == true {
            make_privileged(&mut config);
            let volume = json!({"destination": "/var/lib/aenv", "source": bundle.join("data"), "options": ["rbind"]});
            config["mounts"].as_array_mut().unwrap().push(volume);
        }
        fs::write(bundle.join("config.json"), config.to_string()).unwrap();
        let mut command = self.runc();
        command
            .args(["run", &Self::id(name)])
            .current_dir(bundle)
            .stdin(std::process::Stdio::null());
        command
    }

    fn exec(&self, name: &str, words: impl IntoIterator<Item = String>) -> String {
        output_of(self.runc().args(["exec", &Self::id(name)]).args(words))
    }
}

/// It gets no loop device, as on a host that has made none yet.
fn make_privileged(config: &mut Value) {
    let ours = output_of(Command::new("setpriv").arg("--dump"));
    let ours =
        ours.lines().find_map(|line| line.strip_prefix("Capability bounding set: ")).unwrap();
    let all: Value = ours.split(',').map(|name| format!("CAP_{}", name.to_uppercase())).collect();
    config["process"]["capabilities"] =
        json!({"bounding": all, "effective": all, "permitted": all});
    config["process"]["noNewPrivileges"] = json!(false);
    let devices = [("/dev/fuse", 229), ("/dev/net/tun", 200), ("/dev/loop-control", 237)];
    let devices = devices
        .map(|(path, minor)| json!({"path": path, "type": "c", "major": 10, "minor": minor}));
    let linux = &mut config["linux"];
    linux["devices"] = json!(devices);
    linux["resources"] = json!({"devices": [{"allow": true, "access": "rwm"}]});
    (linux["maskedPaths"], linux["readonlyPaths"]) = (json!([]), json!([]));
    for mount in config["mounts"].as_array_mut().unwrap() {
        mount["options"] = strings(&mount["options"]).filter(|option| option != "ro").collect();
    }
}

#[tokio::test]
#[ignore = "it builds the image; scripts/test --release runs it"]
async fn release_image_runs_a_sandbox_alone_and_as_the_compose_files_services() {
    let dir = scratch("image-");
    let image = Unpacked::build(dir.path());
    let aenv = Aenv { program: binary(), data_dir: dir.path().join("none") };

    let alone = json!({"privileged": true, "environment": {"AENV_ADMIN_KEY": KEY}});
    let mut container = Service::spawn(&mut image.run("alone", &alone));
    container.answers(&format!("{URL}/health")).await;
    image.exec("alone", ["aenv", "doctor"].map(String::from));
    pulls_and_forks(&aenv).await;
    assert!(container.end(Signal::TERM).success());

    let (postgres, store) = (Postgres::start().await, SharedStore::minio().await);
    let mut services = compose::services();
    services["node-1"]["command"] = strings(&services["node-1"]["command"])
        .map(|word| {
            if word.starts_with("--store=") {
                format!("--store={}", store.location())
            } else {
                word
            }
        })
        .collect();
    let mut keys = Command::new("true");
    for (name, value) in point_at_minio(&mut keys).get_envs() {
        if let Some(known) = services["node-1"]["environment"].get_mut(name.to_str().unwrap()) {
            *known = json!(value.unwrap().to_str());
        }
    }
    let mut running = Vec::new();
    for name in ["gateway", "node-1"] {
        services[name]["environment"]["AENV_DATABASE"] = json!(postgres.url());
        let check: Vec<_> = strings(&services[name]["healthcheck"]["test"]).skip(1).collect();
        running.push(Service::spawn(&mut image.run(name, &services[name])));
        running.last_mut().unwrap().answers(check.last().unwrap()).await;
        image.exec(name, check);
    }
    output_of(&mut image.run("templates", &services["templates"]));
    let sandbox = forks(&aenv, "base");
    assert_eq!(aenv.ok(&["exec", &sandbox, "python3", "-c", "print(6 * 7)"]), "42");
    for service in running.iter_mut().rev() {
        assert!(service.end(Signal::TERM).success());
    }
}
