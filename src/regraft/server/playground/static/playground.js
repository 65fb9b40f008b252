// The playground's behavior. Text from users and models is only ever inserted as text nodes.

import { ApiError, fetchJson, hasApiKey, setApiKey, streamChat } from "./api.js";

const FULL_SHADE_NATS = 4; // the change of log-probability that gets the strongest shade
const FINISH_DESCRIPTIONS = { stop: "Finished", length: "Reached the token limit" };

const getElement = (id) => document.getElementById(id);
const tabs = [getElement("generate-tab"), getElement("classify-tab")];
const tokensBySpan = new WeakMap();

let modelCards = [];
let hasCustomAlpha = false; // without `alpha`, the server steers as calibrated
let generationController = null;
let classificationController = null;

function createElement(tagName, text, className = "") {
  const element = document.createElement(tagName);
  element.textContent = text;
  element.className = className;
  return element;
}

function formatProbability(probability) {
  const percentage = 100 * probability;
  return percentage < 0.01 ? "<0.01%" : `${Number(percentage.toPrecision(3))}%`;
}

function setErrorMessage(message) {
  getElement("error").textContent = message;
  getElement("error").hidden = !message;
}

function showError(error) {
  if (error.status === 401) {
    getElement("key-form").hidden = false;
    getElement("api-key").focus();
    getElement("api-key").select();
    setErrorMessage(hasApiKey() ? "The server refused this key." : "");
  } else if (error.name !== "AbortError") {
    setErrorMessage(error instanceof ApiError ? error.message : `The request failed: ${error.message}`);
    getElement("error").scrollIntoView({ block: "nearest" });
  }
}

function selectTab(selectedTab) {
  for (const tab of tabs) {
    const isSelected = tab === selectedTab;
    tab.setAttribute("aria-selected", isSelected);
    tab.tabIndex = isSelected ? 0 : -1;
    getElement(tab.getAttribute("aria-controls")).hidden = !isSelected;
  }
}

function setOptions(select, names) {
  select.replaceChildren(...names.map((name) => new Option(name, name)));
  select.disabled = names.length === 0;
  if (select.disabled) {
    select.append(new Option("None is loaded", ""));
  }
}

async function loadServerDescription() {
  const { data: cards } = await fetchJson("v1/models");
  modelCards = cards.filter((card) => card.type !== "overlay");
  const classifier = await fetchJson("overlays").catch((error) => {
    if (error.status !== 404) {
      throw error;
    }
  });
  const expertNames = modelCards.filter((card) => card.type === "expert").map((card) => card.id);
  setOptions(getElement("expert"), expertNames);
  setOptions(getElement("overlay"), classifier?.overlays ?? []);
  resetAlpha();
  getElement("steered-card").hidden = expertNames.length === 0;
  getElement("legend").hidden = expertNames.length === 0;
  getElement("generate-form").hidden = modelCards.length === 0;
  getElement("no-models").hidden = modelCards.length > 0;
  getElement("classify-form").hidden = !classifier;
  getElement("no-classifier").hidden = Boolean(classifier);
  getElement("key-form").hidden = true;
  getElement("workspace").hidden = false;
  setErrorMessage("");
  selectTab(modelCards.length > 0 ? tabs[0] : tabs[1]);
}

function resetAlpha() {
  const card = modelCards.find((candidate) => candidate.id === getElement("expert").value);
  const slider = getElement("alpha");
  const alpha = card?.alpha ?? 1;
  slider.disabled = !card;
  slider.min = Math.min(0, Math.floor(alpha));
  slider.max = Math.max(2, Math.ceil(alpha));
  slider.value = alpha;
  hasCustomAlpha = false;
  getElement("alpha-value").value = card && card.alpha === undefined ? "as calibrated" : alpha.toFixed(2);
}

/** Appends a stream's text to `container`. If the stream has log-probabilities, each token is shaded. */
class OutputView {
  #container;
  #decoder = new TextDecoder();
  // The characters of the tokens so far. The text omits some: stop strings, special tokens and leading spaces.
  #pendingCharacters = [];

  constructor(container) {
    this.#container = container;
    container.replaceChildren();
  }

  appendChoice({ delta, logprobs }) {
    for (const token of logprobs?.content ?? []) {
      for (const character of this.#decoder.decode(Uint8Array.from(token.bytes), { stream: true })) {
        this.#pendingCharacters.push({ character, token });
      }
    }
    this.#appendText(delta.reasoning_content ?? "", "reasoning");
    this.#appendText(delta.content ?? "", "answer");
  }

  #appendText(text, className) {
    for (const character of text) {
      const index = this.#pendingCharacters.findIndex((pending) => pending.character === character);
      const token = this.#pendingCharacters.splice(0, index + 1).at(-1)?.token;
      let span = this.#container.lastElementChild;
      if (!span?.classList.contains(className) || tokensBySpan.get(span) !== token) {
        span = this.#container.appendChild(createTokenSpan(token, className));
      }
      span.textContent += character;
    }
  }
}

function createTokenSpan(token, className) {
  const span = createElement("span", "", className);
  if (token) {
    const shift = token.logprob - token.base_logprob;
    span.classList.add("token", shift > 0 ? "raised" : "lowered");
    span.style.setProperty("--strength", `${100 * Math.min(1, Math.abs(shift) / FULL_SHADE_NATS)}%`);
    tokensBySpan.set(span, token);
  }
  return span;
}

function selectToken(span) {
  const token = span && tokensBySpan.get(span);
  if (!token) {
    return;
  }
  document.querySelector(".token.selected")?.classList.remove("selected");
  span.classList.add("selected");
  const baseProbability = formatProbability(Math.exp(token.base_logprob));
  const steeredProbability = formatProbability(Math.exp(token.logprob));
  getElement("token-details").textContent =
    `${JSON.stringify(span.textContent)}: ${baseProbability} under the base alone, ${steeredProbability} steered.`;
}

/** Stream one model's answer into the card of `side`, which is "base" or "steered". */
async function streamAnswer(side, body, signal) {
  const view = new OutputView(getElement(`${side}-output`));
  const status = getElement(`${side}-status`);
  getElement(`${side}-name`).textContent = body.model;
  status.textContent = "Generating…";
  try {
    for await (const choice of streamChat(body, signal)) {
      view.appendChoice(choice);
      if (choice.finish_reason) {
        status.textContent = FINISH_DESCRIPTIONS[choice.finish_reason];
      }
    }
  } catch (error) {
    if (signal === generationController.signal) {
      status.textContent = signal.aborted ? "Stopped" : "Failed";
      showError(error);
    }
  }
}

async function generateAnswers() {
  generationController?.abort();
  const controller = new AbortController();
  generationController = controller;
  const body = {
    messages: [{ role: "user", content: getElement("prompt").value }],
    temperature: getElement("temperature").valueAsNumber,
    max_tokens: getElement("max-tokens").valueAsNumber,
  };
  const baseName = modelCards.find((card) => card.type === "base").id;
  const streams = [streamAnswer("base", { ...body, model: baseName }, controller.signal)];
  const expertName = getElement("expert").value;
  if (expertName) {
    const alpha = hasCustomAlpha ? getElement("alpha").valueAsNumber : undefined;
    streams.push(streamAnswer("steered", { ...body, model: expertName, alpha, logprobs: true }, controller.signal));
  }
  getElement("stop").disabled = false;
  await Promise.all(streams);
  if (controller === generationController) {
    if (document.activeElement === getElement("stop")) {
      getElement("generate").focus();
    }
    getElement("stop").disabled = true;
  }
}

function createPredictionCell({ label, probabilities }, isChanged) {
  const cell = createElement("td", `${label} ${formatProbability(probabilities[label])}`, isChanged ? "changed" : "");
  if (isChanged) {
    cell.append(" ", createElement("span", "changed", "token raised"));
  }
  const meter = cell.appendChild(document.createElement("meter"));
  meter.value = probabilities[label];
  meter.setAttribute("aria-hidden", true);
  return cell;
}

async function classifyTexts() {
  classificationController?.abort();
  classificationController = new AbortController();
  const { signal } = classificationController;
  const texts = getElement("texts").value.split("\n").filter((text) => text.trim());
  const overlay = getElement("overlay").value;
  const bodies = overlay ? [{ input: texts }, { input: texts, overlay }] : [{ input: texts }];
  const status = getElement("classify-status");
  const table = getElement("results");
  table.hidden = true;
  status.textContent = "Classifying…";
  let responses;
  try {
    responses = await Promise.all(bodies.map((body) => fetchJson("classify", body, signal)));
  } catch (error) {
    if (!signal.aborted) {
      status.textContent = "Failed";
    }
    throw error;
  }

  const rows = texts.map((text, index) => {
    const predictions = responses.map((response) => response.data[index]);
    const row = document.createElement("tr");
    row.appendChild(createElement("td", text)).dir = "auto";
    for (const prediction of predictions) {
      row.append(createPredictionCell(prediction, prediction.label !== predictions[0].label));
    }
    return row;
  });
  table.tBodies[0].replaceChildren(...rows);
  table.hidden = false;
  getElement("overlay-heading").textContent = `With ${overlay}`;
  getElement("overlay-heading").hidden = !overlay;
  const changedCount = table.querySelectorAll("td.changed").length;
  status.textContent = overlay ? `Labels that the overlay changes: ${changedCount} of ${texts.length}.` : "";
}

function addSubmitHandler(form, handler) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    setErrorMessage("");
    handler().catch(showError);
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) {
      event.preventDefault();
      form.requestSubmit();
    }
  });
}

addSubmitHandler(getElement("generate-form"), generateAnswers);
addSubmitHandler(getElement("classify-form"), classifyTexts);
addSubmitHandler(getElement("key-form"), async () => {
  setApiKey(getElement("api-key").value.trim());
  await loadServerDescription();
  tabs.find((tab) => tab.tabIndex === 0).focus();
});

for (const tab of tabs) {
  tab.addEventListener("click", () => selectTab(tab));
  tab.addEventListener("keydown", (event) => {
    if (event.key === "ArrowLeft" || event.key === "ArrowRight") {
      const otherTab = tabs.find((candidate) => candidate !== tab);
      selectTab(otherTab);
      otherTab.focus();
    }
  });
}

getElement("stop").addEventListener("click", () => generationController.abort());
getElement("expert").addEventListener("change", resetAlpha);
getElement("alpha").addEventListener("input", (event) => {
  hasCustomAlpha = true;
  getElement("alpha-value").value = event.target.valueAsNumber.toFixed(2);
});

const steeredOutput = getElement("steered-output");
steeredOutput.addEventListener("pointerover", (event) => selectToken(event.target));
steeredOutput.addEventListener("keydown", (event) => {
  if (event.key === "ArrowLeft" || event.key === "ArrowRight") {
    event.preventDefault();
    const selectedSpan = steeredOutput.querySelector(".selected");
    const siblingProperty = event.key === "ArrowLeft" ? "previousElementSibling" : "nextElementSibling";
    selectToken(selectedSpan ? selectedSpan[siblingProperty] : steeredOutput.firstElementChild);
  }
});

loadServerDescription().catch(showError);
