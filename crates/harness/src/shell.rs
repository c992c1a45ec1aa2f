//! Commands that are expected to work.

use aenv_client::Sandbox;

pub trait Shell {
    /// The script's output without its last newline. It fails the test unless it exits with 0.
    fn sh(&self, script: &str) -> impl Future<Output = String>;
}

impl Shell for Sandbox {
    async fn sh(&self, script: &str) -> String {
        let output = self.run(script).await.unwrap_or_else(|error| panic!("`{script}`: {error:?}"));
        let (stdout, stderr) =
            (String::from_utf8_lossy(&output.stdout), String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.code, 0, "`{script}` failed: {:?}\n{stdout}{stderr}", output.error);
        stdout.trim_end_matches('\n').to_owned()
    }
}
