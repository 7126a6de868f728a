//! Running a program that prints a credential.

use std::io;
use std::pin::pin;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use serde::de::DeserializeOwned;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, Command};
use tokio::time::timeout;
use tracing::warn;

const DEADLINE: Duration = Duration::from_secs(30);
/// After this long, a warning names the plugin that is still running.
const SLOW: Duration = Duration::from_secs(5);
const OUTPUT_LIMIT: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ProgramError {
    #[error("is not installed")]
    Missing,
    #[error("cannot be run: {0}")]
    Io(#[from] io::Error),
    #[error("did not finish within {DEADLINE:?}, and was killed")]
    Hung,
    #[error("failed ({0}); run it by hand to see why, as its output may hold secrets")]
    Failed(std::process::ExitStatus),
    #[error("printed something other than the expected JSON")]
    Garbage,
}

/// A child's process group, killed on drop. Plugins are often scripts, so a hung one may have children too.
struct Group(Child);

impl Drop for Group {
    fn drop(&mut self) {
        // A child that has been waited for has no id, so a reused one is never signalled.
        if let Some(leader) = self.0.id().and_then(|id| Pid::from_raw(id.try_into().ok()?)) {
            let _ = kill_process_group(leader, Signal::KILL);
        }
    }
}

pub async fn json_output<T: DeserializeOwned>(command: &mut Command) -> Result<T, ProgramError> {
    command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut group = Group(command.spawn().map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => ProgramError::Missing,
        _ => error.into(),
    })?);
    let stdout = group.0.stdout.take().expect("piped above");
    let run = async {
        let mut output = Vec::new();
        if stdout.take(OUTPUT_LIMIT).read_to_end(&mut output).await? as u64 == OUTPUT_LIMIT {
            return Err(ProgramError::Garbage);
        }
        let status = group.0.wait().await?;
        if !status.success() {
            return Err(ProgramError::Failed(status));
        }
        serde_json::from_slice(&output).map_err(|_| ProgramError::Garbage)
    };
    let mut run = pin!(run);
    if let Ok(outcome) = timeout(SLOW, &mut run).await {
        return outcome;
    }
    let program = command.as_std().get_program();
    warn!("the credential plugin {program:?} is still running after {SLOW:?}");
    timeout(DEADLINE - SLOW, run).await.map_err(|_| ProgramError::Hung)?
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn run(script: &str) -> Result<u8, ProgramError> {
        json_output(Command::new("sh").args(["-c", script])).await
    }

    #[tokio::test]
    async fn output_is_bounded_and_checked() {
        assert_eq!(run("echo 7").await.unwrap(), 7);
        assert!(matches!(run("echo 7; exit 3").await, Err(ProgramError::Failed(_))));
        assert!(matches!(run("echo seven").await, Err(ProgramError::Garbage)));
        assert!(matches!(run("yes").await, Err(ProgramError::Garbage)));
    }

    #[tokio::test(start_paused = true)]
    async fn a_hung_program_is_given_up() {
        assert!(matches!(run("sleep 600").await, Err(ProgramError::Hung)));
    }
}
