def pytest_generate_tests(metafunc):
    if "kernels" in metafunc.fixturenames:
        tuned_only = metafunc.config.option.gpu_kernels
        metafunc.parametrize("kernels", ["auto"] if tuned_only else ["auto", "reference"])
