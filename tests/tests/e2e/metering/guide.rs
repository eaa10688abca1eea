//! The guide in docs/metering.md, followed as it is typed there.

use std::path::Path;

use tokio::process::Command;

use super::*;

#[tokio::test]
async fn the_guide_prints_what_it_shows() -> Result<()> {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs");
    let cluster = cluster(1).config(fs::read_to_string(docs.join("example/config.toml"))?).start().await?;
    let guide = fs::read_to_string(docs.join("metering.md"))?;
    let blocks = guide.split("```").filter_map(|block| block.strip_prefix("console\n"));
    let steps: Vec<_> = blocks.flat_map(|block| block.split("$ tallygrid ").skip(1)).collect();
    assert!(steps.len() >= 5, "the guide's commands were not found");
    for (args, shown) in steps.iter().filter_map(|step| step.split_once('\n')) {
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {args}")]).arg(binary());
        let output = shell.current_dir(docs.join("example")).env("TALLYGRID_ADDR", cluster.address(1)).output().await?;
        assert!(output.status.success(), "{args}: {}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(String::from_utf8(output.stdout)?, shown, "{args}");
    }
    Ok(())
}
