//! `root`: where relative paths start.

use super::{BlockSettings, Directive};
use crate::corefile::{Node, Problem, Problems};

#[derive(Debug, PartialEq)]
pub struct Root;

impl Directive for Root {
    const NAME: &'static str = "root";
    const REPEATS: bool = true;

    fn parse(
        node: &Node,
        block: &mut BlockSettings,
        problems: &mut Problems,
    ) -> Result<Self, Problem> {
        node.no_options()?;
        block.root = node.single("PATH")?.into();
        if !block.root.exists() {
            problems.add(node.at.warning(format!("{} does not exist yet", block.root.display())));
        }
        Ok(Self)
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::*;

    #[test]
    fn warnings() {
        assert_warning("root /absent", 2, "/absent does not exist yet");
    }

    #[test]
    fn relative_paths_start_there_wherever_it_stands() {
        let block = block("hosts a\nhosts /b\nendpoints { state c }\nroot /tmp");
        let paths = block.all::<crate::directive::Hosts>().iter().map(|hosts| &hosts.file.path);
        let paths: Vec<_> =
            paths.chain(&block.all::<crate::directive::Endpoints>()[0].watch.state).collect();
        assert_eq!(paths, ["/tmp/a", "/b", "/tmp/c"].map(std::path::Path::new));
    }

    #[test]
    fn errors() {
        assert_errors(&[("root", "is written `root PATH`")]);
    }
}
