//! DataFusion's planner, functions and kernels, held to this crate's rules.

mod catalog;
mod compile;
mod exact;
mod kernels;
mod parse;
mod times;

pub use compile::Compiled;
pub use parse::{Expression, parse_item};

/// The parser and the planner recurse with frames of many kilobytes.
fn on_large_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, String> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(64 << 20).spawn_scoped(scope, work);
        let thread = thread.map_err(|error| format!("cannot start a thread: {error}"))?;
        thread.join().map_err(|_| "the engine fails on it".to_owned())
    })
}
