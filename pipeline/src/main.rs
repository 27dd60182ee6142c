//! The `pipeline` command.

fn main() -> std::process::ExitCode {
    pipeline::main()
}
