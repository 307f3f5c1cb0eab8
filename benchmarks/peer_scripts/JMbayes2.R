suppressMessages(library(JMbayes2))
cores <- min(3L, as.integer(Sys.getenv("CORES"))) # it runs three chains
chains <- if (nzchar(Sys.getenv("BRIEF"))) list(n_iter = 300L, n_burnin = 100L) else list()

joint <- function(event, markers, time) {
  do.call(jm, c(list(event, markers, time_var = time, cores = cores), chains))
}

one_marker <- function() {
  joint(coxph(hazard, cohort$patients), mixed_start(cohort$visits), "t")
}

three_markers <- function() {
  markers <- list(
    lme(log(serBilir) ~ year, cohort$visits, ~ year | id),
    lme(albumin ~ year, cohort$visits, ~ year | id),
    mixed_model(hepatomegaly ~ year, ~ 1 | id, data = cohort$visits, family = binomial())
  )
  joint(coxph(Surv(years, status2) ~ drug + age, cohort$patients), markers, "year")
}

if (stem == "three") {
  cohort <- read_cohort(stem, "year")
  cohort$visits$hepatomegaly <- factor(cohort$visits$hepatomegaly)
  fit <- timed("fit", three_markers())
} else {
  cohort <- read_cohort(stem)
  fit <- timed("fit", one_marker())
}

sizes <- fit$statistics$Effective_Size
kept <- unlist(sizes[grep("^(alphas|gammas|betas.*|sigmas|D|bs_gammas)$", names(sizes))])
report("association", min(sizes$alphas))
report("parameter", min(kept[kept > 0])) # a Bernoulli marker has a constant in place of sigma

if (length(n_scored)) {
  visits <- at_landmark(n_scored)$visits
  timed("posterior", predict(fit, visits, process = "event", times = times, cores = cores))
}
