repos:
  - repo: local
    hooks:
      - id: export
        name: format, clean and export the notebooks
        entry: make export
        language: system
        files: ^nbs/.*\.ipynb$
        pass_filenames: false
