//! Declarations in strings and files.

use std::{
    collections::BTreeMap,
    fs::File,
    io::Read,
    panic,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use nibble_moe_codegen::spec::Text;

use crate::{
    Declarations, ParseError, error, limits,
    report::{Parsed, Report, Reported, Span},
    scope::{self, Scope},
    syntax::{self, Module, Use},
};

/// Reads declarations from a string.
pub fn parse(text: &str) -> Result<Declarations, ParseError> {
    if text.len() > limits::BYTES {
        return Err(ParseError::plain(&format!("cannot read the declarations: {}", too_long())));
    }
    on_own_thread(|| Loader::default().finish(text, None))
}

/// Reads declarations from a file, and from the files that it names with `use`.
pub fn parse_file(path: impl AsRef<Path>) -> Result<Declarations, ParseError> {
    let path = path.as_ref();
    let text = read(path).map_err(|problem| ParseError::plain(&problem))?;
    let files = BTreeMap::from([(identity(path), None)]);
    on_own_thread(|| Loader { files, ..Loader::default() }.finish(&text, Some(path)))
}

/// Reads the texts that a spec remembers. It opens no file.
pub fn parse_origin(texts: &[Text]) -> Result<Declarations, ParseError> {
    on_own_thread(|| {
        let (mut scopes, mut last) = (Vec::new(), Declarations::default());
        for Text { text, imports } in texts {
            if text.len() > limits::BYTES {
                return Err(ParseError::plain(&too_long()));
            }
            let imports: Option<Vec<_>> =
                imports.iter().map(|&index| scopes.get(index).cloned()).collect();
            let imports =
                imports.ok_or_else(|| ParseError::plain("a text imports one that is missing"))?;
            let report = Report::default();
            let read = syntax::lex(text, &report)
                .map(|tokens| scope::resolve(&Module::parse(&tokens, &report), &imports));
            let messages = error::render(report, "<bundle>", text);
            let (Ok((scope, declarations)), []) = (read, &messages[..]) else {
                return Err(ParseError::new(messages));
            };
            scopes.push(Arc::new(scope));
            last = declarations;
        }
        Ok(last.read_from(texts.into()))
    })
}

/// proc-macro2 keeps all text that a thread has lexed until that thread ends, and clearing it
/// would break the spans of any other user. So each parse gets a thread, and no span leaves it.
fn on_own_thread(
    work: impl FnOnce() -> Result<Declarations, ParseError> + Send,
) -> Result<Declarations, ParseError> {
    const STACK_BYTES: usize = 8 << 20;
    thread::scope(|scope| {
        let parser = thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        let parser = parser.map_err(|error| {
            ParseError::plain(&format!("cannot start a thread for the parser: {error}"))
        })?;
        parser.join().unwrap_or_else(|payload| panic::resume_unwind(payload))
    })
}

/// A file's items, and its place among the texts.
type Imported = (Arc<Scope>, usize);

#[derive(Default)]
struct Loader {
    /// Each file is read once. `None` marks those that are still being read.
    files: BTreeMap<PathBuf, Option<Imported>>,
    /// Each follows those that it imports.
    texts: Vec<Text>,
    messages: Vec<String>,
}

impl Loader {
    fn finish(mut self, text: &str, path: Option<&Path>) -> Result<Declarations, ParseError> {
        let (_, declarations) = self.load(text, path);
        if self.messages.is_empty() {
            Ok(declarations.read_from(self.texts))
        } else {
            Err(ParseError::new(self.messages))
        }
    }

    fn load(&mut self, text: &str, path: Option<&Path>) -> (Scope, Declarations) {
        // A lone CR would not end a `//` comment, which would silently swallow the next lines.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let (report, mut places) = (Report::default(), Vec::new());
        let loaded = syntax::lex(&text, &report).map(|tokens| {
            let module = Module::parse(&tokens, &report);
            let imports = module.uses.iter().map(|import| {
                let Ok((scope, place)) = self.import(import, path, &report) else {
                    return Arc::new(Scope::unreadable());
                };
                places.push(place);
                scope
            });
            scope::resolve(&module, &imports.collect::<Vec<_>>())
        });
        let origin = path.map_or("<string>".into(), Path::to_string_lossy);
        self.messages.extend(error::render(report, &origin, &text));
        self.texts.push(Text { text, imports: places });
        loaded.unwrap_or_else(|Reported| (Scope::unreadable(), Declarations::default()))
    }

    fn import(&mut self, import: &Use, from: Option<&Path>, report: &Report) -> Parsed<Imported> {
        match (import, from.and_then(Path::parent)) {
            (Use::File { name, span }, Some(folder)) => {
                self.file(&folder.join(name), *span, report)
            }
            (Use::File { span, .. }, None) => Err(report.help(
                *span,
                "a string cannot `use` a file",
                "save these declarations as a `.moe` file, or paste that file's items here",
            )),
            (Use::Item { name, .. }, _) => Err(report.help(
                name.span,
                "only `moe!` can `use` a Rust path",
                "a file names another file: `use \"common.moe\";`",
            )),
        }
    }

    fn file(&mut self, path: &Path, span: Span, report: &Report) -> Parsed<Imported> {
        let identity = identity(path);
        match self.files.get(&identity) {
            Some(Some(imported)) => return Ok(imported.clone()),
            Some(None) => {
                return Err(report.help(
                    span,
                    format!("`use` forms a cycle: {} leads back to this file", path.display()),
                    "move the shared items to a file that uses neither",
                ));
            }
            None if self.files.len() >= limits::FILES => {
                let message = format!("`use` reaches more than {} files", limits::FILES);
                return Err(report.help(span, message, "merge some of them"));
            }
            None => {}
        }
        let text = read(path).map_err(|problem| report.error(span, problem))?;
        self.files.insert(identity.clone(), None);
        let imported = (Arc::new(self.load(&text, Some(path)).0), self.texts.len() - 1);
        self.files.insert(identity, Some(imported.clone()));
        Ok(imported)
    }
}

/// The same for every path to one file. A pipe has no such path, and stands for itself.
fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}

fn read(path: &Path) -> Result<String, String> {
    let fail = |problem: String| format!("cannot read {}: {problem}", path.display());
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limits::BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(error.to_string()))?;
    if bytes.len() > limits::BYTES {
        return Err(fail(too_long()));
    }
    // A byte-order mark may say UTF-16. Other encodings differ from UTF-8 only in comments.
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

fn too_long() -> String {
    format!("the text is over the limit of {} bytes", limits::BYTES)
}
