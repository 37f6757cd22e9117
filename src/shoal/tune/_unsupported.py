"""The names of Ray Tune's that Shoal lacks, each with the nearest thing that works."""

SCHEDULERS = {
    "FIFOScheduler": "Give no scheduler.",
    "HyperBandScheduler HyperBandForBOHB": "Use ASHAScheduler.",
    "PB2 PopulationBasedTrainingReplay": "Use PopulationBasedTraining.",
    "ResourceChangingScheduler": "Give the trial's trainer a range of workers.",
    "TrialScheduler": "For a rule of your own, give RunConfig a function as `stop`.",
    "create_scheduler": "Call the scheduler's class.",
}
SEARCHERS = {
    "BasicVariantGenerator": "Random search is the default, and TuneConfig has its seed and max_concurrent_trials.",
    "AxSearch BayesOptSearch HEBOSearch HyperOptSearch NevergradSearch TuneBOHB ZOOptSearch": "Use OptunaSearch.",
    "Searcher SearchAlgorithm SearchGenerator create_searcher": "Use OptunaSearch.",
    "Repeater": "Add a grid_search over seeds, and group the rows of get_dataframe().",
}
STOPPERS = {"FunctionStopper": "Give RunConfig the function itself as `stop`.", "NoopStopper": "Leave `stop` out."}
OTHERS = {
    "Trainable": "Write a function with a loop, and give report() each step's result.",
    "run run_experiments Experiment register_trainable": "Use Tuner(function, param_space=...).fit().",
    "register_env": "Make the environment in the trial's function.",
    "ExperimentAnalysis": "Use ResultGrid.from_path.",
    "ResumeConfig": "Give Tuner.restore resume_errored=True, or nothing.",
    "PlacementGroupFactory": "Give with_resources a dict. A trial's trainers reserve their own workers.",
    "CLIReporter JupyterNotebookReporter ProgressReporter": "Give RunConfig verbose=1, or a Callback.",
    "CSVLoggerCallback JsonLoggerCallback": "A sweep always writes results.csv, and each trial's metrics.jsonl.",
    "LoggerCallback": "Subclass Callback, and override on_trial_result.",
    "TBXLoggerCallback": "Use shoal.train.TensorBoardCallback.",
    "TuneReportCheckpointCallback": "Call report() from a callback of that framework's own.",
    "SyncConfig": "Trials send their checkpoints to the tuner, so nothing needs syncing.",
    "SHOULD_CHECKPOINT": "Give report() a checkpoint.",
    "DONE TRAINING_ITERATION TIME_TOTAL_S TRIAL_ID": "Write the field's name, in lower case.",
    "TuneError": "Catch shoal.errors.ShoalError. A failed trial raises nothing, and is in ResultGrid.errors.",
}
