//! The `nibble-moe` command.

fn main() -> std::process::ExitCode {
    nibble_moe_cli::main(std::env::args_os()).into()
}
