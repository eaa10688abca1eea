//! How a command's result becomes a message and an exit code.

use std::io::Write;

use tallygrid_client::Error;
use tonic::Code;

use crate::output::{ClosedPipe, printable};

const DONE: u8 = 0;
const FAILED: u8 = 1;
const OUTCOME_UNKNOWN: u8 = 3;
const NO_SERVER: u8 = 4;

pub const HELP: &str = "Exit codes: 0 done, 1 failed, 2 bad usage, 3 a write may or may not have been applied, \
                        4 no server answers.";

pub fn report(result: anyhow::Result<()>) -> u8 {
    let Err(error) = result else { return DONE };
    if error.is::<ClosedPipe>() {
        return DONE;
    }
    let (code, advice) = match error.chain().find_map(|cause| cause.downcast_ref()) {
        Some(Error::Unknown(_)) => (OUTCOME_UNKNOWN, ""),
        Some(Error::NoServer(_)) => (NO_SERVER, "\nStart one with `tallygrid up`, or name another with --addr."),
        Some(Error::Refused(status)) if status.code() == Code::Unimplemented => {
            (FAILED, "the server does not run the role that this needs. Name one that does with --addr.")
        }
        _ => (FAILED, ""),
    };
    let message = format!("{error:#}{advice}");
    let lines: Vec<_> = message.lines().map(printable).collect();
    // With standard error closed, there is nowhere left to say so.
    let _ = writeln!(std::io::stderr(), "error: {}", lines.join("\n"));
    code
}

#[cfg(test)]
mod tests {
    use anyhow::{Context, anyhow};

    use super::*;

    #[test]
    fn the_cause_decides_the_code_under_any_context() {
        let code = |error: anyhow::Error| report(Err(error).context("loading a file"));
        assert_eq!(code(Error::Unknown("no leader".into()).into()), OUTCOME_UNKNOWN);
        assert_eq!(code(Error::NoServer("a:1".into()).into()), NO_SERVER);
        assert_eq!(code(ClosedPipe.into()), DONE);
        assert_eq!(code(anyhow!("bad row")), FAILED);
    }
}
