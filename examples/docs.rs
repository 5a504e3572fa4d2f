//! Makes the Rust code of the README and of the pages under `docs/` into doctests.
//!
//! They hang off this unpublished package, so that no published one needs a file outside its folder.

macro_rules! pages {
    ($($name:ident: $path:literal,)*) => {
        $(
            #[cfg(doctest)]
            #[doc = include_str!(concat!("../", $path))]
            mod $name {}
        )*

        #[cfg(test)]
        const PAGES: &[&str] = &[$($path),*];
    };
}

pages! {
    readme: "README.md",
    connections: "docs/connections.md",
    guide: "docs/guide.md",
    porting: "docs/porting.md",
    providers: "docs/providers.md",
}

#[test]
fn every_page_with_rust_code_is_listed() -> std::io::Result<()> {
    let root = std::path::Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    let mut with_code = Vec::new();
    for entry in root.read_dir()?.chain(root.join("docs").read_dir()?) {
        let path = entry?.path();
        if path.extension() == Some("md".as_ref())
            && std::fs::read_to_string(&path)?.contains("```rust")
        {
            with_code.push(path);
        }
    }
    let mut listed: Vec<_> = PAGES.iter().map(|page| root.join(page)).collect();
    with_code.sort();
    listed.sort();
    assert_eq!(with_code, listed);
    Ok(())
}
