fn main() -> std::process::ExitCode {
    sidecar_dns::main()
}
