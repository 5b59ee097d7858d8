from tests.backends.cupy.targets import is_mocked

# In an ordinary run, ``test_real_cupy.py`` starts a process for them.
collect_ignore = [] if is_mocked() else ["test_scenarios.py"]
