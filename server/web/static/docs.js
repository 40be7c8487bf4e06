// Renders the OpenAPI document as the API reference page.

import { sendRequest } from "./api.js";
import { createElement, getElement, setDownloadLink } from "./dom.js";

const CONSTRAINT_FORMATTERS = {
  minimum: (limit) => `at least ${limit}`,
  maximum: (limit) => `at most ${limit}`,
  maxLength: (limit) => `up to ${limit} characters`,
  maxItems: (limit) => `up to ${limit} items`,
};

let componentSchemas;

const getSchemaName = (reference) => reference.$ref.split("/").at(-1);
const resolveReference = (reference) => componentSchemas[getSchemaName(reference)];

function joinNodeLists(separator, nodeLists) {
  return nodeLists.flatMap((nodes, index) => (index > 0 ? [separator, ...nodes] : nodes));
}

/** Return a <code> element that may wrap before each dot. */
function renderCode(text) {
  const nodes = String(text).split(/(?=\.)/).flatMap((part) => [part, createElement("wbr")]);
  return createElement("code", {}, ...nodes);
}

/** Return the nodes for `text`, with each span in backticks as <code>. */
function renderInlineText(text = "") {
  return text.split("`").map((part, index) => (index % 2 === 1 ? renderCode(part) : part));
}

/** Return a list of one paragraph, or an empty list if there is no `text`. */
function renderParagraph(text) {
  return text ? [createElement("p", {}, ...renderInlineText(text))] : [];
}

function renderCard(id, ...children) {
  return createElement("section", { id, className: "card" }, ...children);
}

/** Each of `rows` is a list of cells, and each cell is a list of nodes. */
function renderTable(headings, rows) {
  const renderRow = (cellTag, cells) =>
    createElement("tr", {}, ...cells.map((nodes) => createElement(cellTag, {}, ...nodes)));
  return createElement(
    "table",
    {},
    createElement("thead", {}, renderRow("th", headings.map((heading) => [heading]))),
    createElement("tbody", {}, ...rows.map((cells) => renderRow("td", cells))),
  );
}

function renderType(schema) {
  if (schema.$ref) {
    const name = getSchemaName(schema);
    return [createElement("a", { href: `#${name}` }, name)];
  }
  const variants = schema.oneOf ?? schema.anyOf;
  if (variants) return joinNodeLists(" or ", variants.map(renderType));
  const literals = "const" in schema ? [schema.const] : schema.enum;
  if (literals) return joinNodeLists(", ", literals.map((literal) => [renderCode(literal)]));
  if (schema.items) return ["list of ", ...renderType(schema.items)];
  return [schema.contentEncoding ?? schema.format ?? schema.type];
}

/** Return the nodes for a field's description, default value and constraints. */
function renderFieldNotes(schema) {
  const constraints = schema.anyOf?.[0] ?? schema;
  const notes = Object.entries(CONSTRAINT_FORMATTERS)
    .filter(([keyword]) => keyword in constraints)
    .map(([keyword, formatConstraint]) => formatConstraint(constraints[keyword]));
  if (["string", "number", "boolean"].includes(typeof schema.default)) {
    notes.unshift(`default ${schema.default}`);
  }
  return [...renderInlineText(schema.description), createElement("small", {}, notes.join(", "))];
}

function renderFields({ properties, required = [] }) {
  const rows = Object.entries(properties).map(([name, schema]) => [
    [renderCode(name), createElement("small", {}, required.includes(name) ? "" : "optional")],
    renderType(schema),
    renderFieldNotes(schema),
  ]);
  return renderTable(["Field", "Type", "Notes"], rows);
}

function renderParameters(parameters) {
  const properties = Object.fromEntries(
    parameters.map(({ name, schema, description }) => [name, { ...schema, description }]),
  );
  const required = parameters.filter((parameter) => parameter.required).map(({ name }) => name);
  return renderFields({ properties, required });
}

function renderEvents({ oneOf }) {
  const rows = oneOf.map((reference) => {
    const { properties, description } = resolveReference(reference);
    return [renderType(properties.type), renderType(reference), renderInlineText(description)];
  });
  return renderTable(["Event", "Shape", "Notes"], rows);
}

function renderResponses(responses) {
  const rows = Object.entries(responses).flatMap(([status, { description, content }]) => {
    if (!content) return [[[status], [], renderInlineText(description)]];
    return Object.entries(content).map(([mediaType, { schema }]) => [
      [status],
      [...renderType(schema), createElement("small", {}, mediaType)],
      renderInlineText(schema.description ?? description),
    ]);
  });
  return renderTable(["Status", "Body", "Notes"], rows);
}

/** Return a heading and `render(value)`, or an empty list if there is no `value`. */
function renderSubsection(title, value, render) {
  return value ? [createElement("h3", {}, title), render(value)] : [];
}

function renderEndpointName({ method, path }) {
  return renderCode(`${method.toUpperCase()} ${path}`);
}

function renderEndpoint(endpoint) {
  const { operation } = endpoint;
  const formSchema = operation.requestBody?.content["multipart/form-data"].schema;
  return renderCard(
    endpoint.path,
    createElement("h2", {}, renderEndpointName(endpoint)),
    ...renderParagraph(operation.summary),
    ...renderParagraph(operation.description),
    ...renderSubsection("Parameters", operation.parameters, renderParameters),
    ...renderSubsection("Multipart form", formSchema && resolveReference(formSchema), renderFields),
    ...renderSubsection("Client events", operation["x-client-events"], renderEvents),
    ...renderSubsection("Server events", operation["x-server-events"], renderEvents),
    ...renderSubsection("Replies", operation.responses, renderResponses),
  );
}

function renderSchema([name, schema]) {
  const heading = createElement("h2", {}, name);
  return renderCard(name, heading, ...renderParagraph(schema.description), renderFields(schema));
}

function renderTableOfContents(endpoints) {
  const rows = endpoints.map((endpoint) => [
    [createElement("a", { href: `#${endpoint.path}` }, renderEndpointName(endpoint))],
    [endpoint.operation.summary],
  ]);
  return renderTable(["Request", "Purpose"], rows);
}

function renderDocument({ info, paths, components }) {
  componentSchemas = components.schemas;
  const endpoints = Object.entries(paths).flatMap(([path, operations]) =>
    Object.entries(operations).map(([method, operation]) => ({ path, method, operation })),
  );
  return [
    renderCard("contents", ...renderParagraph(info.description), renderTableOfContents(endpoints)),
    ...endpoints.map(renderEndpoint),
    ...Object.entries(componentSchemas).map(renderSchema),
  ];
}

try {
  const openApiJson = await (await sendRequest("openapi.json")).text();
  getElement("reference").append(...renderDocument(JSON.parse(openApiJson)));
  const downloadLink = getElement("openapi-download");
  setDownloadLink(downloadLink, "openapi.json", openApiJson);
  downloadLink.hidden = false;
  getElement(location.hash.slice(1))?.scrollIntoView();
} catch (error) {
  getElement("server-status").textContent = error.message;
}
