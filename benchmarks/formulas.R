# R's answer to one model of formulas.py, which hands it over in a JSON file and reads the reply.
suppressMessages({library(lmerTest); library(glmmTMB); library(ordinal); library(emmeans)})
emm_options(lmer.df = "satterthwaite", lmerTest.limit = 1e6, msg.interaction = FALSE)

answer <- function(case) {
  data(list = case$data, package = case$package, envir = environment())
  d <- as.data.frame(get(case$data))
  if (!is.null(case$prepare)) d <- within(d, eval(parse(text = case$prepare)))
  formula <- as.formula(case$formula)
  d <- droplevels(d[intersect(names(d), c(all.vars(formula), unlist(case$columns)))])
  for (name in setdiff(names(d), all.vars(formula[[2]])))
    if (is.ordered(d[[name]])) d[[name]] <- factor(d[[name]], ordered = FALSE)
  seconds <- system.time(m <- eval(parse(text = case$call)))[["elapsed"]]
  table <- coef(summary(m))
  if (inherits(m, "glmmTMB")) table <- table$cond
  if (inherits(m, "clmm")) table <- table[names(m$beta), , drop = FALSE]
  found <- list(
    data = d, levels = lapply(Filter(is.factor, d), levels), seconds = seconds,
    names = I(rownames(table)), estimates = I(table[, 1]), errors = I(table[, 2]),
    log_likelihood = as.numeric(logLik(m))
  )
  if (inherits(m, "glmerMod") && m@devcomp$dims["nAGQ"] > 1) {
    # By quadrature, glmer measures from the saturated model.
    y <- getME(m, "y")
    found$log_likelihood <- found$log_likelihood - family(m)$aic(y, weights(m), y, weights(m), 0) / 2
  }
  if (inherits(m, "lmerMod")) {
    found$df <- I(table[, "df"])
    found$spreads <- I(as.data.frame(VarCorr(m))$sdcor)
    if (length(attr(terms(m), "term.labels"))) {
      tests <- anova(m)
      found$anova <- data.frame(term = rownames(tests), tests[c("F value", "NumDF", "DenDF")])
    }
    if (!is.null(case$means))
      found$means <- as.data.frame(emmeans(m, case$means, data = d))[c("emmean", "SE", "df")]
  }
  found
}

files <- commandArgs(TRUE)
cases <- jsonlite::read_json(files[1])
jsonlite::write_json(lapply(cases, answer), files[2], auto_unbox = TRUE, digits = NA)
