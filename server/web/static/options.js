// The options form: model, language and keywords.

import { sendRequest } from "./api.js";
import { getElement } from "./dom.js";

const modelSelect = getElement("model");
const languageSelect = getElement("language");
const keywordsInput = getElement("keywords");

let models = [];

/** Fetch the server's models, and populate the model and language lists. */
export async function loadModels() {
  models = await (await sendRequest("page/models")).json();
  if (models.length > 1) {
    // With an empty name, the server selects a model by language.
    const languages = Object.assign({}, ...models.map((model) => model.languages));
    models.unshift({ name: "", languages });
  }
  const modelOptions = models.map(({ name }) => ({ value: name, label: name || "Automatic" }));
  setSelectOptions(modelSelect, modelOptions);
  updateLanguageOptions();
}

/**
 * Return the form's current values.
 * @returns {{model: string, language: string, keywords: string[]}}
 */
export function getSelectedOptions() {
  const keywords = keywordsInput.value.split(",").map((keyword) => keyword.trim()).filter(Boolean);
  return { model: modelSelect.value, language: languageSelect.value, keywords };
}

function updateLanguageOptions() {
  const languageOptions = Object.entries(models[modelSelect.selectedIndex].languages)
    .map(([value, label]) => ({ value, label }))
    .sort((first, second) => first.label.localeCompare(second.label));
  setSelectOptions(languageSelect, [{ value: "auto", label: "Detect" }, ...languageOptions]);
}

/** Replace the options of `select`, and keep its selected value if `options` includes it. */
function setSelectOptions(select, options) {
  const selectedValue = select.value;
  select.replaceChildren(
    ...options.map(({ value, label }) => new Option(label, value, false, value === selectedValue)),
  );
}

modelSelect.onchange = updateLanguageOptions;
getElement("options").onsubmit = (event) => event.preventDefault();
