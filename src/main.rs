/// Its background thread gives freed memory back, so a reload or a refill does not raise the footprint for good.
#[global_allocator]
static ALLOCATOR: tikv_jemallocator::Jemalloc = tikv_jemallocator::Jemalloc;

fn main() -> std::process::ExitCode {
    keepwarm::cli::main()
}
