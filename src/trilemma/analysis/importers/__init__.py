"""Opens the results of other load generators, so that they can be reported, compared and fitted like Trilemma's runs.

Only figures that mean the same as one of Trilemma's metrics are read, and what a file lacks stays absent.

    reading       the entry point: opens any stored run, and finds which tool wrote a file or a folder
    tools         a parser for each tool: vLLM's and SGLang's benchmarks, GuideLLM, AIPerf, inference-perf and LLMPerf
    imported_run  what a parser returns, and how that becomes a manifest, a table and a summary

To add a tool, write its parser in `tools` and list it in `RESULT_FORMATS`.
"""
