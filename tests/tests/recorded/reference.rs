//! The pages that list every parameter and every help topic.

use std::fmt::Write;

use btl::Node;
use btl::params::Settings;

const PARAMETERS: &str = "\
# Parameters

<!-- Generated from the declarations by tests/tests/recorded. -->

Each source below overrides those before it. `btl-harness info` shows every value and its origin.

| Source | Example |
|---|---|
| the default | |
| a TOML file: `BTL_CONFIG`, `Builder::config_file` or `--config` | `cq_size = 2000` under `[openib]`, or `openib.cq_size = 2000` |
| the environment | `BTL_OPENIB_CQ_SIZE=2000`; `btl.spin_time` is `BTL_SPIN_TIME` |
| code or the command line | `.param(\"openib.cq_size\", 2000)`, `--param openib.cq_size=2000` |

Sizes read `64k`, `64K`, `64 KiB` or `65536`. Durations take a unit: `500us`, `20ms`, `30s`. A
file is UTF-8, or UTF-16 with a byte-order mark. It may have CRLF, any letter case in names, and quoted numbers.
An unknown name is an error with the nearest known one as a hint. Settings in a file or the
environment for a transport that the program lacks are ignored.
";

const HELP: &str = "\
# Help topics

<!-- Generated from the help.txt files by tests/tests/recorded. -->

These are all the warnings that btl shows. Each goes to standard error once for each set of values,
and repeats are counted. `Builder::help` sends them to `tracing` or to a callback instead, which
gets the topic's name and the values in braces as fields.
";

#[test]
fn parameters() {
    let builder = Node::builder().settings(Settings::new().without_environment());
    let builder = builder
        .with(btl_sm::Sm)
        .with(btl_openib::OpenIb)
        .with(btl_tcp::Tcp);
    let params = builder.params().unwrap();
    let mut entries: Vec<_> = params.iter().collect();
    entries.sort_by_key(|entry| (!entry.name().starts_with("btl."), entry.name()));

    let (mut page, mut last_section) = (PARAMETERS.to_owned(), "");
    for entry in entries {
        let (section, _) = entry.name().split_once('.').unwrap();
        if std::mem::replace(&mut last_section, section) != section {
            page += &format!(
                "\n## {section}\n\n| Name | Default | Allowed | Meaning |\n|---|---|---|---|\n"
            );
        }
        let default = match entry.default() {
            "" => "empty".to_owned(),
            text => format!("`{text}`"),
        };
        let allowed = entry.range().unwrap_or_else(|| entry.kind().to_string());
        let cells = [
            format!("`{}`", entry.name()),
            default,
            allowed,
            entry.help().to_owned(),
        ];
        writeln!(
            page,
            "| {} |",
            cells.map(|cell| cell.replace('|', "\\|")).join(" | ")
        )
        .unwrap();
    }
    crate::check("docs/parameters.md", &page);
}

#[test]
fn help_topics() {
    let mut catalogs = vec![&btl::HELP, &btl::transport::connect::HELP, &btl_sm::HELP];
    catalogs.push(&btl::bootstrap::HELP);
    catalogs.extend(btl_openib::CATALOGS);
    catalogs.extend([&btl_tcp::HELP, &btl::help::HELP]);
    static OMPI: btl::help::Catalog =
        btl::help::Catalog::new("ompi", include_str!("../../../btl-ompi/src/help.txt"));
    catalogs.push(&OMPI);
    let mut page = HELP.to_owned();
    for catalog in catalogs {
        writeln!(page, "\n## {}", catalog.name()).unwrap();
        for topic in catalog.topics() {
            writeln!(
                page,
                "\n### {}\n\n```text\n{}\n```",
                topic.name(),
                topic.template().trim()
            )
            .unwrap();
        }
    }
    crate::check("docs/help-topics.md", &page);
}
