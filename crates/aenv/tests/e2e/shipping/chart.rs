//! The Helm chart, against a real API server. There is no kubelet, so the test starts the pods'
//! commands itself, as the API server has them.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_harness::storage::{SharedStore, point_at_minio, scratch};
use aenv_harness::{Background, Image, Postgres, binary, copy_kernel_to, isolate, output_of};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::programs::{Aenv, PATH, Service};
use super::{KEY, URL, checkout, tool};

struct Kubernetes {
    dir: PathBuf,
    _servers: [Background; 2],
}

impl Kubernetes {
    async fn start(dir: &Path) -> Self {
        isolate();
        fs::write(dir.join("tokens"), "token,admin,admin,system:masters").unwrap();
        let key = "ecparam -genkey -name prime256v1 -noout -out key";
        output_of(Command::new("openssl").args(key.split(' ')).current_dir(dir));
        let config = json!({
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": true}}],
            "users": [{"name": "test", "user": {"token": "token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        });
        fs::write(dir.join("kubeconfig"), config.to_string()).unwrap();
        let spawn = |name: &str, flags: &str| {
            let log = fs::File::create(dir.join(name).with_extension("log")).unwrap();
            Background::spawn(
                tool(name).args(flags.split_whitespace()).current_dir(dir).stderr(log),
            )
        };
        // No controller makes a namespace's default service account here, or counts its quotas.
        let flags = "--etcd-servers=http://127.0.0.1:2379 --cert-dir=certs --token-auth-file=tokens
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
            --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=test
            --service-account-key-file=key --service-account-signing-key-file=key
            --disable-admission-plugins=ServiceAccount,ResourceQuota --allow-privileged";
        let _servers = [spawn("kube-apiserver", flags), spawn("etcd", "--data-dir=etcd")];
        let this = Self { dir: dir.to_owned(), _servers };
        aenv_harness::eventually("the API server is ready", async || {
            std::net::TcpStream::connect("127.0.0.1:6443").is_ok()
                && this
                    .client("kubectl", "get namespace default")
                    .output()
                    .unwrap()
                    .status
                    .success()
        })
        .await;
        this
    }

    fn client(&self, name: &str, line: &str) -> Command {
        let mut command = tool(name);
        command.env_clear().env("HOME", &self.dir).env("KUBECONFIG", self.dir.join("kubeconfig"));
        command.args(line.split(' ')).current_dir(&self.dir);
        command
    }

    fn kubectl(&self, line: &str) -> String {
        output_of(&mut self.client("kubectl", line))
    }

    fn get(&self, object: &str) -> Value {
        serde_json::from_str(&self.kubectl(&format!("get {object} --output=json"))).unwrap()
    }

    fn helm(&self, line: &str, values: &Value) -> Command {
        fs::write(self.dir.join("values.json"), values.to_string()).unwrap();
        let mut command = self.client("helm", line);
        command.arg(checkout("deploy/helm/aenv")).arg("--values=values.json");
        command
    }

    /// What a kubelet would run for the pod's container, with the programs of `bin`.
    fn container(&self, pod: &Value, bin: &Path) -> Command {
        let container = &pod["containers"][0];
        let words = |key: &str| container[key].as_array().map(|words| words.iter().map(text));
        let mut line = words("command").map_or(vec!["aenv"], Iterator::collect).into_iter();
        let mut command = Command::new(line.next().unwrap());
        command.args(line).args(words("args").into_iter().flatten()).current_dir("/").env_clear();
        command.env("PATH", format!("{}:{PATH}", bin.display())).env("AENV_CONFIG", "/dev/null");
        for variable in container["env"].as_array().unwrap() {
            let (secret, field) =
                (&variable["valueFrom"]["secretKeyRef"], &variable["valueFrom"]["fieldRef"]);
            let value = if secret.is_object() {
                let template = format!("{{{{index .data {}|base64decode}}}}", secret["key"]);
                let get =
                    format!("get secret {} --output=go-template --template", text(&secret["name"]));
                output_of(self.client("kubectl", &get).arg(template))
            } else if field["fieldPath"] == "spec.nodeName" {
                "machine-1".into()
            } else {
                text(&variable["value"]).replace("http://aenv:8000", URL)
            };
            command.env(text(&variable["name"]), value);
        }
        if let Some(user) = container["securityContext"]["runAsUser"].as_u64() {
            command.uid(user.try_into().unwrap()).gid(user.try_into().unwrap());
        }
        command
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

async fn passes_probes(service: &mut Service, pod: &Value) {
    let container = &pod["containers"][0];
    for probe in ["startupProbe", "readinessProbe", "livenessProbe"] {
        let get = &container[probe]["httpGet"];
        let port =
            container["ports"].as_array().unwrap().iter().find(|port| port["name"] == get["port"]);
        service
            .answers(&format!(
                "http://127.0.0.1:{}{}",
                port.unwrap()["containerPort"],
                text(&get["path"])
            ))
            .await;
    }
}

fn bad_values_are_refused(kubernetes: &Kubernetes, values: &Value) {
    for (setting, words) in [
        ("image.repository=", "image.repository must"),
        ("secret.adminKey=", "give secret.adminKey"),
        ("secret.existing=mine", "belong in that Secret"),
        ("ingress.domain=", "need ingress.domain"),
        ("cache.npmUpstream=", "cache.npmUpstream must"),
        ("gateway.replica=3", "replica"),
        ("node.resources.limits.memory=1.5G", "whole number of Mi"),
    ] {
        let output =
            kubernetes.helm("template aenv", values).args(["--set", setting]).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(words), "{setting}: {said}");
    }
}

/// The operator's own definition is far larger. This one knows only the kind.
fn define_pod_monitors(kubernetes: &Kubernetes) {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "podmonitors.monitoring.coreos.com"},
        "spec": {
            "group": "monitoring.coreos.com",
            "scope": "Namespaced",
            "names": {"kind": "PodMonitor", "plural": "podmonitors"},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    });
    fs::write(kubernetes.dir.join("definition.json"), definition.to_string()).unwrap();
    kubernetes.kubectl("create --filename=definition.json");
}

#[tokio::test]
async fn kubernetes_accepts_the_chart_and_its_pods_on_minio_form_a_cluster() {
    let (dir, bin) = (scratch("chart-"), tempfile::tempdir().unwrap());
    let (dir, bin) = (dir.path(), bin.path());
    let (kubernetes, postgres, store) =
        tokio::join!(Kubernetes::start(dir), Postgres::start(), SharedStore::minio());
    let mut keys = Command::new("true");
    let keys: Value = point_at_minio(&mut keys)
        .get_envs()
        .map(|(name, value)| (name.to_str().unwrap(), value.and_then(|value| value.to_str())))
        .collect();
    let values = json!({
        "image": {"repository": "registry.test/aenv", "pullSecrets": ["login"]},
        "secret": {
            "databaseUrl": postgres.url(),
            "adminKey": KEY,
            "awsAccessKeyId": keys["AWS_ACCESS_KEY_ID"],
            "awsSecretAccessKey": keys["AWS_SECRET_ACCESS_KEY"],
        },
        "store": {"url": store.location(), "region": keys["AWS_REGION"], "endpoint": keys["AWS_ENDPOINT_URL"]},
        "ingress": {"domain": "sandbox.test", "className": "any", "tlsSecret": "wildcard"},
        "templates": {"base": Image::tiny().write(&dir.join("base"))},
        "cache": {
            "enabled": true,
            "aptHosts": ["*.apt.test"],
            "pythonUpstream": "https://index.test/",
            "pythonFilesUpstream": "https://files.test",
            "npmUpstream": "https://npm.test",
        },
        "metrics": {"podMonitor": true, "gatewayKeySecret": "watcher"},
        "node": {
            "resources": {"limits": {"memory": "10Gi"}},
            "settings": {"pool-memory": 0, "no-prefetch": true, "allow-private": ["10.1.0.0/16", "10.2.0.0/16"]},
        },
    });
    define_pod_monitors(&kubernetes);
    bad_values_are_refused(&kubernetes, &values);

    // The least that will do, and then everything, which also shows that no fixed field changes.
    let least = json!({"image": {"repository": "aenv"}, "secret": {"existing": "mine"}, "store": {"url": "/store"}});
    output_of(&mut kubernetes.helm("install aenv", &least));
    output_of(&mut kubernetes.helm("upgrade aenv", &values));
    fs::write(dir.join("all.yaml"), output_of(&mut kubernetes.client("helm", "get manifest aenv")))
        .unwrap();
    kubernetes.kubectl("apply --server-side --force-conflicts --dry-run=server --validate=strict --filename=all.yaml");
    assert_eq!(kubernetes.get("ingress/aenv")["spec"]["rules"][0]["host"], "*.sandbox.test");

    let [gateway, node, job, cache] = [
        "deployment/aenv-gateway",
        "daemonset/aenv-node",
        "job/aenv-templates-2",
        "deployment/aenv-cache",
    ]
    .map(|object| kubernetes.get(object)["spec"]["template"]["spec"].take());
    kubernetes.kubectl("label namespace default pod-security.kubernetes.io/enforce=restricted");
    for (spec, is_restricted) in [(&gateway, true), (&job, true), (&cache, true), (&node, false)] {
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, "spec": spec});
        fs::write(dir.join("pod.json"), pod.to_string()).unwrap();
        let made = kubernetes
            .client("kubectl", "create --dry-run=server --filename=pod.json")
            .output()
            .unwrap();
        assert_eq!(made.status.success(), is_restricted, "{made:?}");
    }
    assert!(
        node["containers"][0]["args"].as_array().unwrap().contains(&json!("--memory-limit=9216"))
    );

    assert_eq!(node["priorityClassName"], "system-node-critical");

    // Where a user other than root can run it.
    fs::set_permissions(bin, Permissions::from_mode(0o755)).unwrap();
    output_of(Command::new("cp").arg(binary()).arg(bin.join("aenv")));
    let [mut serve, mut work, mut pull] =
        [&gateway, &node, &job].map(|pod| kubernetes.container(pod, bin));
    drop(kubernetes);
    copy_kernel_to(&dir.join("data"));
    work.env("AENV_DATA_DIR", dir.join("data"))
        .envs(std::env::vars_os().filter(|(name, _)| name == "AENV_RUNTIME"));
    let (mut serving, mut working) = (Service::spawn(&mut serve), Service::spawn(&mut work));
    passes_probes(&mut serving, &gateway).await;
    passes_probes(&mut working, &node).await;
    working.answers("http://127.0.0.1:7001/metrics").await;
    working.answers("http://[::1]:7001/health").await;
    output_of(&mut pull);

    let aenv = Aenv { program: binary(), data_dir: dir.join("none") };
    assert!(aenv.ok(&["node", "list"]).contains("machine-1"));
    assert!(aenv.ok(&["env"]).contains("E2B_API_URL=https://api.sandbox.test\n"));
    let sandbox = aenv.ok(&["start", "base", "--detach"]);
    assert_eq!(aenv.ok(&["exec", &sandbox, "echo", "hello"]), "hello");
    assert!(aenv.ok(&["exec", &sandbox, "cat", "/etc/npmrc"]).contains("=http://aenv-cache:3144/"));
    let scraped = crate::http().get(format!("{URL}/metrics")).bearer_auth(KEY).send().await;
    scraped.unwrap().error_for_status().unwrap();
    assert!(working.end(Signal::TERM).success() && serving.end(Signal::TERM).success());
}
