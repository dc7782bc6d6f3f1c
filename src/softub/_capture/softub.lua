-- A Wireshark dissector for UnifiedBus as softub sends it: native packets from the LPH on (link
-- type USER0), and UB over Ethernet in UDP. docs/guides/capture.md lists the fields.

local ub = Proto("ub", "UnifiedBus")
local uboe = Proto("uboe", "UB over Ethernet")

local UB_PORT = 4792
local ICRC_SIZE, ICV_SIZE, RTPH_SIZE, CIPH_SIZE = 4, 12, 16, 16
local MAX_DATAGRAM = 8400
local CONTROL, IPV4, IPV6, CNA16, CNA24, BYPASS = 0, 3, 4, 6, 7, 9
local UTP_DATA, DATA, ACK, ACK_CC, SACK, SACK_CC, CNP = 0, 1, 2, 3, 5, 6, 8
local NLP_CIPH, EXCHANGE_MARK = 3, 0x7F
local SEND, READ, MANAGEMENT, TAACK, READ_RESPONSE, ATOMIC_RESPONSE = 0, 6, 0x10, 0x11, 0x12, 0x13

-- Names -------------------------------------------------------------------------------------------

local function from(first, list)
  local names = {}
  for index, name in ipairs(list) do names[first + index - 1] = name end
  return names
end

-- Each transaction opcode's name, and the extension headers that may follow its BTAH or ATAH.
local OPERATIONS = {
  [0x00] = { "Send", "mtetah ofstetah tvetah" },
  [0x01] = { "Send_with_immediate", "mtetah ofstetah immetah tvetah" },
  [0x03] = { "Write", "maetah tvetah" },
  [0x04] = { "Write_with_immediate", "mtetah maetah immetah tvetah" },
  [0x05] = { "Write_with_notify", "maetah ntfetah tvetah" },
  [0x06] = { "Read", "ofstetah maetah tvetah" },
  [0x07] = { "Atomic_compare_swap", "maetah tvetah", atomic = true },
  [0x08] = { "Atomic_swap", "maetah tvetah", atomic = true },
  [0x09] = { "Atomic_store", "maetah tvetah", atomic = true },
  [0x0A] = { "Atomic_load", "maetah tvetah", atomic = true },
  [0x0B] = { "Atomic_fetch_add", "maetah tvetah", atomic = true },
  [0x0C] = { "Atomic_fetch_sub", "maetah tvetah", atomic = true },
  [0x0D] = { "Atomic_fetch_and", "maetah tvetah", atomic = true },
  [0x0E] = { "Atomic_fetch_or", "maetah tvetah", atomic = true },
  [0x0F] = { "Atomic_fetch_xor", "maetah tvetah", atomic = true },
  [0x10] = { "Management", "mgmtetah" },
  [0x11] = { "TAACK", "" },
  [0x12] = { "Read_response", "ofstetah" },
  [0x13] = { "Atomic_response", "" },
  [0x14] = { "Write_with_be", "maetah tvetah", masked = true },
  [0x15] = { "Prefetch_tgt", "maetah" },
  [0x17] = { "Writeback", "maetah tvetah" },
  [0x18] = { "Writeback_with_be", "maetah tvetah", masked = true },
  [0x19] = { "Write_with_atomic_add", "maetah ntfetah tvetah" },
}
local OPCODES = {}
for opcode, operation in pairs(OPERATIONS) do OPCODES[opcode] = operation[1] end

local CFGS = {
  [CONTROL] = "link control block", [IPV4] = "IPv4", [IPV6] = "IPv6", [5] = "network control",
  [CNA16] = "16-bit CNA", [CNA24] = "24-bit CNA", [BYPASS] = "TP bypass",
}
local TP_OPCODES = {
  [UTP_DATA] = "UTP data", [DATA] = "RTP data", [ACK] = "TPACK", [ACK_CC] = "TPACK-CC",
  [SACK] = "TPSACK", [SACK_CC] = "TPSACK-CC", [CNP] = "CNP",
}
local STATUSES = { [0] = "done", "receiver not ready", "page fault", "error", [5] = "accepted" }
local ERRORS = from(0, { "sequence error", "unsupported request", "remote abort", "expired stamp" })
local ORDERS = from(0, { "NO", "RO", "SO" })
local REQUESTERS = from(0, { "send queue", "send queue in ROL", "sequence context" })
local REDUCTIONS = from(0, { "sum", "product", "min", "max", "and", "or", "xor" })
local ELEMENTS = from(1, {
  "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
  "float16", "bfloat16", "float32", "float64",
})
local ATOMIC_FUNCTIONS = from(0, { "add", "clr", "eor", "set", "smax", "smin", "umax", "umin" })
local SETUP_KINDS = from(1, { "hello", "welcome", "close" })
local EXCHANGE_KINDS = from(1, { "request", "challenge", "proof", "grant", "refusal" })
local REASONS = from(0, {
  "none", "silent", "unreachable", "closed", "idle", "unknown channel", "unknown device",
  "another version", "full", "exited", "no direct path", "port down", "not in the fabric",
  "fabric gone", "wrong key", "key required", "no key", "overdue", "another family",
  "unknown host", "translated", "keepalive",
})
local BLOCKS = {
  [0x11] = "Retry_Req", [0x12] = "Retry_Ack", [0x24] = "Crd_Ack", [0x30] = "Param_Exchg",
  [0xC8] = "Init",
}
local SCANS = { [0] = "topology", "set CNA", "get CNA", [0x80] = "carry" }
-- By code, then sub-code.
local MESSAGES = {
  [0x10] = "link up", [0x11] = "link down", [0x13] = "presence", [0x20] = "read",
  [0x21] = "write", [0x3F] = "vendor", [0x60] = "register", [0x61] = "deregister",
}

-- Layouts -----------------------------------------------------------------------------------------

local fields, layouts = {}, {}
local HEX, EID, RAW = "hex", "eid", "raw"

local function field(name, label, bits, form)
  local filter = "ub." .. name
  if form == EID then return ProtoField.ipv6(filter, label) end
  if form == RAW then return ProtoField.bytes(filter, label) end
  local number = bits > 32 and ProtoField.uint64 or ProtoField.uint32
  if form == HEX then return number(filter, label, base.HEX) end
  return number(filter, label, base.DEC, form)
end

local function declare(name, label, bits, form)
  fields[name] = fields[name] or field(name, label, bits, form)
end

-- A field is { name, offset, bits, label, form }, and its filter is ub.GROUP.name. The forms of
-- one header share a group. Where two of them differ in a field's width, the wider comes first.
local function layout(key, title, group, size, list)
  for _, each in ipairs(list) do declare(group .. "." .. each[1], each[4], each[3], each[5]) end
  fields[group] = fields[group] or ProtoField.none("ub." .. group, title)
  layouts[key] = { title = title, group = group, size = size, fields = list }
end

layout("lph", "Link header (LPH)", "lph", 4, {
  { "crd", 0, 1, "Returns credit" }, { "ack", 1, 1, "Frees retry buffer" },
  { "crd_vl", 2, 4, "Credit's lane" }, { "vl", 7, 4, "Virtual lane" },
  { "cfg", 12, 4, "CFG", CFGS }, { "shortest", 16, 1, "Shortest paths only" },
  { "per_packet", 17, 1, "Per-packet balancing" }, { "plength", 18, 14, "PLENGTH", HEX },
})
layout("block", "Link control block", "block", 3, {
  { "flits", 1, 5, "Flits, less one" }, { "kind", 16, 8, "Kind", BLOCKS },
})
for bits, key in pairs({ [16] = "nth16", [24] = "nth24" }) do
  layout(key, "Network header (NTH)", "nth", bits / 4 + 4, {
    { "src", 0, bits, "Source CNA", HEX }, { "dst", bits, bits, "Destination CNA", HEX },
    { "cci", 2 * bits, 16, "Congestion (CCI)", HEX }, { "lbf", 2 * bits + 16, 8, "LBF", HEX },
    { "sl", 2 * bits + 24, 4, "Service level" }, { "mgmt", 2 * bits + 28, 1, "From the UBFM" },
    { "nlp", 2 * bits + 29, 3, "NLP" },
  })
end
layout("ip_nth", "Network header (IP-NTH)", "nth", 6, {
  { "cci", 0, 16, "Congestion (CCI)", HEX }, { "npi", 23, 25, "Partition (NPI)", HEX },
})
layout("rtph", "Transport header (RTPH)", "tp", RTPH_SIZE, {
  { "last", 0, 1, "Last" }, { "opcode", 1, 7, "Opcode", TP_OPCODES },
  { "version", 8, 2, "Version" }, { "padding", 10, 2, "Padding" }, { "nlp", 12, 4, "NLP" },
  { "src", 16, 24, "Source TPN", HEX }, { "dst", 40, 24, "Destination TPN", HEX },
  { "wants_ack", 64, 1, "Asks for a response" }, { "fake", 65, 1, "Fake" },
  { "psn", 72, 24, "PSN" }, { "status", 96, 3, "RSPST", STATUSES }, { "info", 99, 5, "RSPINFO" },
  { "msn", 104, 24, "TPMSN" },
})
layout("stamped_rtph", "Transport header (RTPH)", "tp", RTPH_SIZE, {
  { "last", 0, 1 }, { "opcode", 1, 7 }, { "version", 8, 2 }, { "padding", 10, 2 }, { "nlp", 12, 4 },
  { "src", 16, 24 }, { "dst", 40, 24 }, { "wants_ack", 64, 1 }, { "fake", 65, 1 },
  { "stamp_scale", 66, 2, "Stamp's scale" }, { "stamp_high", 68, 4, "Stamp's high bits" },
  { "psn", 72, 24 }, { "stamp_low", 96, 8, "Stamp's low bits" }, { "msn", 104, 24 },
})
layout("utph", "Transport header (UTPH)", "tp", RTPH_SIZE, {
  { "opcode", 1, 7 }, { "version", 8, 2 }, { "padding", 10, 2 }, { "nlp", 12, 4 },
})
layout("ctph", "Transport header (CTPH)", "tp", 1, {
  { "ctp_opcode", 0, 2, "Opcode", from(0, { "data", "CNP" }) }, { "padding", 2, 2 },
  { "nlp", 4, 4 },
})
layout("cetph", "Congestion feedback (CETPH)", "cetph", 8, {
  { "value", 0, 64, "Feedback", HEX }, { "ack_seq", 0, 32, "Ack_Seq" },
})
layout("cnp", "Congestion notice (CETPH)", "cetph", 16, {
  { "value", 0, 64 }, { "ecn", 0, 2, "ECN" }, { "loc", 2, 1, "At the last hop" },
})
layout("saetph", "Selective ack (SAETPH)", "saetph", 4, {
  { "size", 5, 3, "BitMapSize" }, { "max_psn", 8, 24, "Highest PSN received" },
})
layout("ciph", "Encryption header (CIPH)", "ciph", CIPH_SIZE, {
  { "id", 0, 32, "CIP ID", HEX }, { "nlp", 32, 4, "NLP" }, { "epoch", 36, 28, "Epoch" },
  { "sn", 64, 64, "SN" },
})
layout("upih32", "Partition header (UPIH)", "upih", 4, { { "upi", 8, 24, "UPI", HEX } })
layout("upih16", "Partition header (UPIH)", "upih", 2, { { "upi", 1, 15 } })
layout("eidh256", "Entity header (EIDH)", "eidh", 32, {
  { "src", 0, 128, "Source EID", EID }, { "dst", 128, 128, "Destination EID", EID },
})
layout("eidh40", "Entity header (EIDH)", "eidh", 5, {
  { "short_src", 0, 20, "Source EID", HEX }, { "short_dst", 20, 20, "Destination EID", HEX },
})

-- A compact BTAH is the start of a full one.
local BTAH = {
  { "opcode", 0, 8, "Opcode", OPCODES }, { "version", 8, 2, "Version" },
  { "ee", 10, 2, "Environment" }, { "tv_en", 12, 1, "Has a TokenValue" },
  { "poison", 13, 1, "Poison" }, { "ud_flag", 15, 1, "Has a UDETAH" },
  { "tassn", 16, 16, "TASSN" }, { "no_taack", 32, 1, "No TAACK" },
  { "ordered_completion", 33, 1, "Ordered completion" }, { "order", 34, 2, "Order", ORDERS },
  { "mt_en", 36, 1, "Has an MTETAH" }, { "solicited", 37, 1, "Solicited" },
  { "retry", 38, 1, "Retry" }, { "alloc", 39, 1, "Asks for a context" },
  { "exclusive", 41, 1, "Exclusive" }, { "rc_type", 42, 2, "Requester", REQUESTERS },
  { "rc_id", 44, 20, "Requester's number" },
}
layout("btah", "Request header (BTAH)", "ta", 8, BTAH)
layout("compact_btah", "Request header (compact BTAH)", "ta", 4, { table.unpack(BTAH, 1, 7) })
layout("atah", "Response header (ATAH)", "ta", 8, {
  { "opcode", 0, 8 }, { "version", 8, 2 }, { "sv", 12, 1, "Grants a context" },
  { "poison", 13, 1 }, { "tassn", 16, 16 }, { "status", 32, 3, "RSPST", STATUSES },
  { "info", 35, 5, "RSPINFO" }, { "rc_type", 42, 2 }, { "rc_id", 44, 20 },
})
layout("compact_atah", "Response header (compact ATAH)", "ta", 4, {
  { "opcode", 0, 8 }, { "version", 8, 2 }, { "refused", 10, 2, "Access check failed" },
  { "poison", 13, 1 }, { "tassn", 16, 16 },
})
layout("udetah", "Vendor data (UDETAH)", "udetah", 4, { { "function", 8, 4, "Function" } })
layout("reduce_udetah", "Reduction (UDETAH)", "udetah", 4, {
  { "function", 8, 4 }, { "reduce", 8, 4, "Reduction", REDUCTIONS },
  { "element", 12, 4, "Element", ELEMENTS },
})
layout("compact_udetah", "Vendor data (UDETAH)", "udetah", 4, {
  { "function", 8, 4 }, { "part", 19, 1, "Part of a line" }, { "first", 20, 6, "First byte" },
  { "count", 26, 6, "Bytes" },
})
layout("maetah", "Memory access (MAETAH)", "maetah", 16, {
  { "address", 0, 64, "Address", HEX }, { "token_id", 68, 20, "TokenID", HEX },
  { "length", 96, 32, "Length" },
})
layout("compact_maetah", "Memory access (compact MAETAH)", "maetah", 12, {
  { "so", 60, 1, "Strong order" }, { "size", 61, 3, "Length code" }, { "token_id", 76, 20 },
})
layout("mtetah", "Message target (MTETAH)", "mtetah", 4, {
  { "hint", 0, 8, "Hint" }, { "type", 10, 2, "Type", from(0, { "queue", "queue", "group" }) },
  { "jetty", 12, 20, "Jetty" },
})
layout("tvetah", "Token (TVETAH)", "tvetah", 4, { { "token", 0, 32, "TokenValue", HEX } })
layout("ofstetah", "Offset (OFSTETAH)", "ofstetah", 4, { { "kib", 8, 24, "Offset in KiB" } })
layout("immetah", "Immediate (IMMETAH)", "immetah", 16, {
  { "data", 0, 64, "Immediate", HEX }, { "token", 64, 32, "TokenValue", HEX },
  { "length", 96, 32, "Message length" },
})
layout("ntfetah", "Notification (NTFETAH)", "ntfetah", 24, {
  { "address", 0, 64, "Address", HEX }, { "token_id", 68, 20, "TokenID", HEX },
  { "token", 96, 32, "TokenValue", HEX }, { "data", 128, 64, "Value", HEX },
})
layout("mgmtetah", "Management (MGMTETAH)", "mgmtetah", 4, {
  { "sub_code", 0, 4, "Sub-code" }, { "code", 4, 3, "Code" }, { "response", 7, 1, "Response" },
  { "status", 8, 8, "Status", HEX }, { "length", 20, 12, "PDU length" },
})
layout("scan", "Scan header", "scan", 6, {
  { "has_return", 27, 1, "Has a return path" }, { "path_type", 28, 4, "Path type" },
  { "hops", 32, 8, "Hops" }, { "step", 40, 8, "Step" },
})
layout("scan_pdu", "Scan PDU", "scan_pdu", 24, {
  { "version", 0, 8, "Version" }, { "command", 8, 8, "Command", SCANS },
  { "opcode", 16, 8, "Opcode" }, { "x", 24, 8, "Slice or status", HEX },
  { "queue", 32, 8, "Queue" }, { "words", 40, 8, "Length in words" }, { "msn", 48, 16, "MSN" },
  { "guid", 64, 128, "GUID", RAW },
})
layout("setup", "Channel set-up", "setup", 40, {
  { "version", 0, 8, "Version" }, { "kind", 8, 8, "Kind", SETUP_KINDS },
  { "reason", 16, 16, "Reason", REASONS }, { "src", 32, 32, "Sender's TPN", HEX },
  { "dst", 64, 32, "Receiver's TPN", HEX }, { "acknowledges", 96, 1, "Acknowledges" },
  { "selective", 97, 1, "Selective retransmission" }, { "fast", 98, 1, "Fast retransmission" },
  { "congestion", 99, 2, "Congestion control", from(0, { "none", "DCQCN", "CAQM", "LDCP" }) },
  { "psn", 104, 24, "PSN" }, { "mtu", 128, 16, "MTU" }, { "reorder", 144, 16, "Reorder window" },
  { "window", 160, 32, "Buffer" }, { "silence", 192, 32, "Longest silence in ms" },
  { "group", 224, 64, "Group", HEX }, { "lifetime", 288, 32, "Stamps' lifetime in microseconds" },
})
local EXCHANGE = {
  { "version", 8, 8, "Version" }, { "kind", 16, 8, "Kind", EXCHANGE_KINDS },
  { "reason", 24, 8, "Reason", REASONS }, { "nonce", 32, 128, "Nonce", RAW },
  { "answer", 160, 128, "Cookie or nonce", RAW }, { "id", 288, 32, "CIP ID", HEX },
  { "tag", 320, 256, "HMAC", RAW },
}
layout("exchange", "Key exchange", "exchange", 72, EXCHANGE)
layout("refusal", "Key exchange", "exchange", 20, { table.unpack(EXCHANGE, 1, 4) })

declare("nth.marked", "Marked as congested", 1)
declare("saetph.bitmap", "Bitmap", 0, RAW)
declare("scan.paths", "Paths", 0, RAW)
declare("beetah", "Byte enables (BEETAH)", 0, RAW)
declare("payload", "Payload", 0, RAW)
declare("payload_length", "Payload length", 32)
declare("ciphertext", "Ciphertext", 0, RAW)
declare("icv", "ICV", 0, RAW)
declare("icrc", "ICRC", 32, HEX)
local BAD, GOOD, UNVERIFIED = 0, 1, 2
declare("icrc.status", "ICRC status", 2, from(0, { "Bad", "Good", "Unverified" }))
ub.fields = fields

local function problem(name, text, group, severity)
  return ProtoExpert.new("ub." .. name, text, expert.group[group], expert.severity[severity])
end
local problems = {
  bad_icrc = problem("bad_icrc", "Bad ICRC", "CHECKSUM", "ERROR"),
  malformed = problem("malformed", "Malformed packet", "MALFORMED", "ERROR"),
  cut = problem("cut", "The capture ends inside the headers", "UNDECODED", "NOTE"),
  refusal = problem("refusal", "Refusal", "RESPONSE_CODE", "WARN"),
}
ub.experts = problems

-- The ICRC ----------------------------------------------------------------------------------------

local band, bxor, rshift = bit.band, bit.bxor, bit.rshift
local CRC_TABLE = {}
for byte = 0, 255 do
  local crc = byte
  for _ = 1, 8 do crc = bxor(rshift(crc, 1), band(-band(crc, 1), 0xEDB88320)) end
  CRC_TABLE[byte] = crc
end

-- Whether the last four bytes are the CRC-32 of the others, low byte first.
local function ends_with_its_crc(bytes)
  local crc, byte = -1, string.byte
  for index = 1, #bytes do
    crc = bxor(rshift(crc, 8), CRC_TABLE[band(bxor(crc, byte(bytes, index)), 0xFF)])
  end
  return bxor(crc, 0xDEBB20E3) == 0
end

-- A key exchange has its CRC high byte first.
local function with_crc_reversed(bytes) return bytes:sub(1, -5) .. bytes:sub(-4):reverse() end

local function with_ones(bytes, offset, count)
  return bytes:sub(1, offset) .. string.rep("\255", count) .. bytes:sub(offset + count + 1)
end

local function two_bytes(number)
  return string.char(band(rshift(number, 8), 0xFF), band(number, 0xFF))
end

-- `ends` has both addresses and both ports. The identification counts as 0.
local function with_ip_and_udp(ends, datagram)
  return "\69\255" .. two_bytes(#datagram + 28) .. "\0\0\64\0\255\17\255\255" .. ends
    .. two_bytes(#datagram + 8) .. "\255\255" .. datagram
end

-- Reading -----------------------------------------------------------------------------------------

local function bits_at(bytes, offset, count)
  local last, value = offset + count - 1, 0
  for index = rshift(offset, 3), rshift(last, 3) do value = value * 256 + bytes:byte(index + 1) end
  return math.floor(value / 2 ^ (7 - last % 8) % 2 ^ count)
end

-- One packet, as it is read. `size` is the packet's, of which the capture may hold less.
local Reader = {}
Reader.__index = Reader

local function reader(tvb, start, size, tree)
  local held = math.max(0, math.min(size, tvb:len() - start))
  local self = { tvb = tvb, start = start, size = size, at = 0, trailer = 0, words = {} }
  self.bytes = held > 0 and tvb:raw(start, held) or ""
  self.tree = held > 0 and tree:add(ub, tvb(start, held)) or tree:add(ub)
  return setmetatable(self, Reader)
end

function Reader:range(offset, size) return self.tvb(self.start + offset, size) end

function Reader:say(format, ...) self.words[#self.words + 1] = format:format(...) end

function Reader:stop(why, text) error({ why = why, text = text }) end

function Reader:left() return self.size - self.trailer - self.at end

function Reader:need(size, what)
  if size > self:left() then self:stop("malformed", "it ends inside " .. what) end
  if self.at + size > #self.bytes then self:stop("cut", "cut short") end
end

function Reader:peek(what)
  self:need(1, what)
  return self.bytes:byte(self.at + 1)
end

-- Adds a header to the tree, and returns its numbers by name.
function Reader:header(key)
  local form = layouts[key]
  self:need(form.size, "the " .. form.title)
  local item = self.tree:add(fields[form.group], self:range(self.at, form.size))
  item:set_text(form.title)
  local values = { item = item }
  for _, each in ipairs(form.fields) do
    local name, offset, bits = each[1], 8 * self.at + each[2], each[3]
    local range = self:range(rshift(offset, 3), rshift(offset % 8 + bits + 7, 3))
    if bits <= 32 then
      values[name] = bits_at(self.bytes, offset, bits)
      item:add(fields[form.group .. "." .. name], range, values[name])
    else
      values[name] = bits == 64 and range:uint64() or nil
      item:add(fields[form.group .. "." .. name], range)
    end
  end
  self.at = self.at + form.size
  return values
end

-- Adds as much of the next `size` bytes as the capture holds.
function Reader:data(name, size)
  if size < 0 or size > self:left() then self:stop("malformed", "its lengths disagree") end
  local held = math.min(size, #self.bytes - self.at)
  if held > 0 then self.tree:add(fields[name], self:range(self.at, held)) end
  self.at = self.at + size
end

function Reader:payload(size)
  self:data("payload", size)
  self.tree:add(fields["payload_length"], size):set_generated()
end

-- `covered` gives what the ICRC was computed over, from the whole packet.
function Reader:expect_icrc(covered) self.trailer, self.covered = ICRC_SIZE, covered end

function Reader:check_icrc()
  local status = UNVERIFIED
  if #self.bytes == self.size and self.size >= ICRC_SIZE then
    local item = self.tree:add_le(fields["icrc"], self:range(self.size - ICRC_SIZE, ICRC_SIZE))
    if self.covered then status = ends_with_its_crc(self.covered(self.bytes)) and GOOD or BAD end
    if status == BAD then
      item:add_proto_expert_info(problems.bad_icrc)
      self:say("[bad ICRC]")
    end
  end
  self.tree:add(fields["icrc.status"], status):set_generated()
end

-- Returns its text for the Info column.
function Reader:run(read)
  local finished, stop = pcall(read, self)
  if not finished then
    if type(stop) ~= "table" then error(stop, 0) end
    self.tree:add_proto_expert_info(problems[stop.why])
    self:say(stop.why == "cut" and "[%s]" or "[malformed: %s]", stop.text)
  end
  if self.trailer == ICRC_SIZE then self:check_icrc() end
  local text = table.concat(self.words, " ")
  self.tree:append_text(", " .. text)
  return text
end

function Reader:refusal(text)
  self:say("[%s]", text)
  self.tree:add_proto_expert_info(problems.refusal, text)
end

function Reader:status(header)
  if header.status == 0 or header.status == 5 then return end
  self:refusal(header.status == 3 and ERRORS[header.info] or STATUSES[header.status] or "refused")
end

-- Transactions ------------------------------------------------------------------------------------

local function read_udetah(r, opcode, compact)
  local fetches = opcode == READ or OPERATIONS[opcode].atomic
  if fetches or not OPERATIONS[opcode][2]:find("maetah") then
    local h = r:header(compact and "compact_udetah" or "udetah")
    if opcode == 0x09 or opcode == 0x0A then r:say("%s", ATOMIC_FUNCTIONS[h["function"]] or "?") end
    if h.part == 1 then r:say("Part=%d+%d", h.first, h.count) end
  else
    local h = r:header("reduce_udetah")
    r:say("Reduce=%s(%s)", REDUCTIONS[h.reduce] or "?", ELEMENTS[h.element] or "?")
  end
end

local function read_maetah(r, compact)
  local h = r:header(compact and "compact_maetah" or "maetah")
  if compact then
    local range = r:range(r.at - layouts.compact_maetah.size, 8)
    h.address, h.length = range:uint64():rshift(6):lshift(6), bit.lshift(64, h.size)
    h.item:add(fields["maetah.address"], range, h.address)
    h.item:add(fields["maetah.length"], range, h.length)
  end
  r:say("Addr=0x%s Len=%d", h.address:tohex():gsub("^0+(.)", "%1"), h.length)
end

local function read_extensions(r, ta, compact)
  local found = {}
  for key in OPERATIONS[ta.opcode][2]:gmatch("%a+") do
    local absent = key == "tvetah" and ta.tv_en == 0
      or key == "ofstetah" and compact and ta.opcode >= READ
    if key == "maetah" then
      read_maetah(r, compact)
    elseif not absent then
      found[key] = r:header(key)
    end
  end
  return found
end

-- `may_be_setup` is for the carriages that channel set-up uses.
local function read_transaction(r, padding, compact, may_be_setup)
  local opcode = r:peek("the transaction header")
  local operation = OPERATIONS[opcode]
  if not operation then r:stop("malformed", ("opcode 0x%02x is undefined"):format(opcode)) end
  local is_response = opcode >= TAACK and opcode <= ATOMIC_RESPONSE
  r:say("%s", operation[1])
  local name_at = #r.words
  local ta = r:header((compact and "compact_" or "") .. (is_response and "atah" or "btah"))
  if ta.ud_flag == 1 then read_udetah(r, opcode, compact) end
  local found = read_extensions(r, ta, compact)
  local size = r:left() - padding

  if may_be_setup and opcode == SEND and found.mtetah.jetty == 0 then
    r.words[name_at] = "Channel set-up"
    if size == layouts.setup.size and r.at + size <= #r.bytes then
      local setup = r:header("setup")
      r:say("%s", SETUP_KINDS[setup.kind] or "?")
      if setup.reason ~= 0 then r:say("(%s)", REASONS[setup.reason] or "?") end
      return
    end
  elseif opcode == MANAGEMENT then
    local h = found.mgmtetah
    r:say("%s", MESSAGES[16 * h.code + h.sub_code] or ("%d.%d"):format(h.code, h.sub_code))
    r:say(h.response == 1 and "response" or "request")
    if h.status ~= 0 then r:refusal(("status 0x%02x"):format(h.status)) end
  elseif found.mtetah then
    r:say("Jetty=%d", found.mtetah.jetty)
  end
  r:say("TASSN=%d", ta.tassn)
  if ta.retry == 1 then r:say("[retry]") end
  if ta.status then r:status(ta) end
  if (ta.refused or 0) ~= 0 then r:refusal("access check failed") end
  if operation.masked and size > 0 then
    local enables = math.floor(size / 9)
    r:data("beetah", enables)
    size = size - enables
  end
  r:payload(size)
  if size > 0 then r:say("Bytes=%d", size) end
end

-- Transports --------------------------------------------------------------------------------------

local function read_entity(r, nlp)
  if nlp > 2 then r:stop("malformed", ("NLP %d is reserved"):format(nlp)) end
  if nlp == 0 then return end
  r:header(nlp == 1 and "upih32" or "upih16")
  r:header(nlp == 1 and "eidh256" or "eidh40")
end

local function read_sealed(r)
  local ciph = r:header("ciph")
  r:say("Encrypted SN=%s", tostring(ciph.sn))
  r:data("ciphertext", r:left() - ICV_SIZE)
  r:data("icv", ICV_SIZE)
end

local function read_ctp(r)
  local tp = r:header("ctph")
  if tp.ctp_opcode > 1 then r:stop("malformed", "its CTP opcode is undefined") end
  read_entity(r, tp.nlp)
  if tp.ctp_opcode == 0 then return read_transaction(r, tp.padding, false, true) end
  r:say("CNP")
  r:header("cnp")
end

-- `flags` is the ninth byte of an RTPH, which has a stamp's scale.
local function is_stamped(opcode, flags) return opcode == DATA and flags % 64 >= 16 end

local function read_rtp_or_utp(r)
  local opcode = r:peek("the transport header") % 128
  if not TP_OPCODES[opcode] then r:stop("malformed", "its transport opcode is undefined") end
  local sealed = r.at + 2 <= #r.bytes and r.bytes:byte(r.at + 2) % 16 == NLP_CIPH
  if sealed then r.trailer = 0 end
  local stamped = is_stamped(opcode, r.bytes:byte(r.at + 9) or 0)
  local tp = r:header(opcode == UTP_DATA and "utph" or stamped and "stamped_rtph" or "rtph")
  if tp.version ~= 0 then r:stop("malformed", "its transport version is unknown") end

  if opcode > DATA or sealed then
    local is_nak = tp.status == 3 and tp.info == 0
    r:say("%s", is_nak and "TPNAK" or TP_OPCODES[opcode])
    if tp.psn and opcode ~= CNP then r:say("PSN=%d", tp.psn) end
    if opcode > DATA and not is_nak then r:status(tp) end
  end
  if sealed then return read_sealed(r) end
  if opcode <= DATA then
    read_entity(r, tp.nlp)
    if tp.fake == 1 then r:say("Fake") else read_transaction(r, tp.padding, false, not tp.psn) end
    if tp.psn then r:say("PSN=%d", tp.psn) end
  elseif opcode == CNP then
    r:header("cnp")
  end
  if opcode == ACK_CC or opcode == SACK_CC then r:header("cetph") end
  if opcode == SACK or opcode == SACK_CC then
    local sack = r:header("saetph")
    r:say("Highest=%d", sack.max_psn)
    r:data("saetph.bitmap", bit.lshift(8, sack.size))
  end
end

-- Native packets ----------------------------------------------------------------------------------

local function read_scan(r)
  r:say("Scan")
  r:header("upih16")
  local scan = r:header("scan")
  if scan.path_type > 2 then r:stop("malformed", "its path type is reserved") end
  local path = 4 * math.ceil(bit.lshift(scan.hops, scan.path_type) / 8)
  r:data("scan.paths", (1 + scan.has_return) * path)
  local pdu = r:header("scan_pdu")
  r:say("%s %s", SCANS[pdu.command] or "?", pdu.opcode == 0 and "response" or "request")
  r:say("Hops=%d MSN=%d", scan.hops, pdu.msn)
  r:payload(r:left())
end

local function note_marks(r, nth)
  local mode = rshift(nth.cci, 13)
  local marked = (mode == 2 or mode == 4) and nth.cci % 2 == 1
    or mode == 0 and band(nth.cci, 0x600) == 0x600
  nth.item:add(fields["nth.marked"], marked and 1 or 0):set_generated()
  if marked then r:say("[marked]") end
end

local function read_with_cnas(r, cfg, pinfo)
  local nth = r:header(cfg == CNA24 and "nth24" or "nth16")
  pinfo.cols.src:set(("0x%x"):format(nth.src))
  pinfo.cols.dst:set(("0x%x"):format(nth.dst))
  note_marks(r, nth)
  if cfg == BYPASS then return read_transaction(r, 0, true, false) end

  local is_scan, cci_at = cfg == CNA16 and nth.nlp == 1, r.at - 4
  r:expect_icrc(function(bytes)
    -- What changes on the way counts as all ones: CCI, LBF and a Scan header's Step.
    bytes = with_ones(bytes, cci_at, 3)
    return (is_scan and with_ones(bytes, cci_at + 11, 1) or bytes):sub(layouts.lph.size + 1)
  end)
  if is_scan then return read_scan(r) end
  if nth.nlp == 0 then return read_ctp(r) end
  if nth.nlp == 2 and cfg == CNA24 then return read_rtp_or_utp(r) end
  r:stop("malformed", ("the NTH's NLP %d is reserved"):format(nth.nlp))
end

local IP = { [IPV4] = Dissector.get("ip"), [IPV6] = Dissector.get("ipv6") }

function ub.dissector(tvb, pinfo, tree)
  pinfo.cols.protocol:set("UB")
  local packet, ip = reader(tvb, 0, tvb:reported_len(), tree), nil
  pinfo.cols.info:set(packet:run(function(r)
    r:need(2, "the link header")
    local cfg = r.bytes:byte(2) % 16
    if cfg == CONTROL then
      r:say("%s", BLOCKS[r:header("block").kind] or "Control block")
      return r:payload(r:left())
    end
    r:header("lph")
    if IP[cfg] then
      note_marks(r, r:header("ip_nth"))
      r:say("%s", CFGS[cfg])
      r:need(1, "the IP header")
      ip = IP[cfg]
    elseif cfg == CNA16 or cfg == CNA24 or cfg == BYPASS then
      read_with_cnas(r, cfg, pinfo)
    else
      r:stop("malformed", ("CFG %d is not one that softub sends"):format(cfg))
    end
  end))
  if ip then
    packet.tree:set_len(packet.at)
    -- A cut or malformed IP packet raises an error here, after Wireshark has shown the cause.
    pcall(ip.call, ip, tvb:range(packet.at):tvb(), pinfo, tree)
  end
  return tvb:len()
end

-- UB over Ethernet --------------------------------------------------------------------------------

local ip_source, ip_destination = Field.new("ip.src"), Field.new("ip.dst")
local interface_description = Field.new("frame.interface_description")

-- Nil under IPv6, which softub does not send.
local function ends_of(pinfo)
  local sources, destinations = { ip_source() }, { ip_destination() }
  if #sources == 0 or #destinations == 0 then return nil end
  return sources[#sources].range:raw() .. destinations[#destinations].range:raw()
    .. two_bytes(pinfo.src_port) .. two_bytes(pinfo.dst_port)
end

local function has_transport_header(bytes)
  if #bytes < RTPH_SIZE then return false end
  local opcode, second = bytes:byte(1), bytes:byte(2)
  local nlp = second % 16
  return TP_OPCODES[opcode % 128] ~= nil and second < 64 and (nlp <= 1 or nlp == NLP_CIPH)
    and (bytes:byte(9) % 64 == 0 or is_stamped(opcode % 128, bytes:byte(9)))
end

local function is_sealed(bytes) return #bytes >= 2 and bytes:byte(2) % 16 == NLP_CIPH end

local function is_intact(ends, bytes)
  return ends ~= nil and #bytes <= MAX_DATAGRAM and ends_with_its_crc(with_ip_and_udp(ends, bytes))
end

-- With segmentation offload, a capture on the sending host shows a run of datagrams as one. They
-- have one size, but for the last, and the second nearly always has the TPNs of the first.
local function segment_size(ends, bytes)
  if not has_transport_header(bytes) then return nil end
  local sealed = is_sealed(bytes)
  if not sealed and is_intact(ends, bytes) then return #bytes end
  local tpns, cip_id, tries = bytes:sub(3, 8), bytes:sub(17, 20), 0
  for size = RTPH_SIZE + ICRC_SIZE, math.min(#bytes - RTPH_SIZE, MAX_DATAGRAM), 4 do
    if sealed then
      local next = bytes:sub(size + 1, size + 20)
      if next:sub(17) == cip_id and has_transport_header(next) then return size end
    elseif size <= 256 or bytes:sub(size + 3, size + 8) == tpns and tries < 8 then
      if size > 256 then tries = tries + 1 end
      if is_intact(ends, bytes:sub(1, size)) then return size end
    end
  end
  return nil
end

local function read_datagram(r, ends)
  if r:peek("the transport header") ~= EXCHANGE_MARK then
    r:expect_icrc(ends and function(bytes) return with_ip_and_udp(ends, bytes) end)
    return read_rtp_or_utp(r)
  end
  r:expect_icrc(with_crc_reversed)
  local h = r:header(r:left() < layouts.exchange.size and "refusal" or "exchange")
  r:say("Key exchange %s", EXCHANGE_KINDS[h.kind] or "?")
  if h.reason ~= 0 then r:refusal(REASONS[h.reason] or "refused") end
end

local function is_own_capture()
  local description = interface_description()
  return description ~= nil and tostring(description.value):find("^softub ") ~= nil
end

function uboe.dissector(tvb, pinfo, tree)
  local ends, size = ends_of(pinfo), tvb:reported_len()
  local step = not is_own_capture() and segment_size(ends, tvb:raw()) or size
  local texts, start = {}, 0
  repeat
    local packet = reader(tvb, start, math.min(step, size - start), tree)
    texts[#texts + 1] = packet:run(function(r) read_datagram(r, ends) end)
    start = start + step
  until start >= tvb:len()
  pinfo.cols.protocol:set("UB")
  pinfo.cols.info:set(texts[1] .. (#texts > 1 and (" (and %d more)"):format(#texts - 1) or ""))
  return tvb:len()
end

-- A device listens on a port of its own. A CRC that fits is proof, and what else passes between
-- the same two ports is then taken for UB too: damaged packets, and encrypted ones.
local function recognise(tvb, pinfo, tree)
  local bytes = tvb:raw()
  local function is_proven()
    if bytes:byte(1) == EXCHANGE_MARK then
      return #bytes >= 24 and ends_with_its_crc(with_crc_reversed(bytes))
    end
    return not is_sealed(bytes) and segment_size(ends_of(pinfo), bytes) ~= nil
  end
  -- A capture that missed the key exchange has no proof, so it goes by the fields that are zero.
  local function looks_sealed()
    return has_transport_header(bytes) and is_sealed(bytes)
      and #bytes >= RTPH_SIZE + CIPH_SIZE + ICV_SIZE and tvb:reported_len() % 4 == 0
      and band(bytes:byte(21), 0xDF) == 0 and bytes:sub(25, 26) == "\0\0"
  end
  if not (is_own_capture() or is_proven() or looks_sealed()) then return false end
  pinfo.conversation = uboe
  uboe.dissector(tvb, pinfo, tree)
  return true
end

uboe:register_heuristic("udp", recognise)
DissectorTable.get("udp.port"):add(UB_PORT, uboe)
DissectorTable.get("wtap_encap"):add(wtap_encaps.USER0, ub)
