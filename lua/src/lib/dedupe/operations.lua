-- The state transitions of one piece of work. Each is a Transition (see records.lua).

---@type Transition
local function claim_work(call, state, ttl_ms, is_owner, fingerprint, result)
  if state and fingerprint ~= (call.fingerprint or "") then
    return "mismatch", ttl_ms, ""
  elseif state and not (state == "running" and is_owner) then
    return state, ttl_ms, result
  end
  return "claimed", call.lease_ms, "", "running", call.lease_ms, call.fingerprint
end

---@type Transition
local function complete_work(call, state, ttl_ms, is_owner, fingerprint, result)
  if state and not is_owner then
    return 0
  elseif state and state ~= "running" then
    -- A resend changes nothing. It still writes, because WAIT counts only its own connection's writes.
    return 1, nil, nil, state, ttl_ms, fingerprint, result
  elseif call.oversize then
    return 1, nil, nil, "oversize", call.keep_ms, fingerprint or call.fingerprint
  end
  return 1, nil, nil, "done", call.keep_ms, fingerprint or call.fingerprint, call.result
end

---@type Transition
local function renew_claim(call, state, ttl_ms, is_owner, fingerprint)
  if state ~= "running" or not is_owner then
    return 0
  end
  return 1, nil, nil, "running", math.max(call.lease_ms, ttl_ms), fingerprint
end

---@type Transition
local function release_claim(_, state, _, is_owner)
  if state == "running" and is_owner then
    return 1, nil, nil, "deleted"
  end
  return state and 0 or 1
end

--- A tick is a claim that expires when the next tick starts.
---@type Transition
local function claim_tick(call, state, ttl_ms, is_owner, _, _, now_ms)
  local tick_ms = call.from_ms or now_ms - (now_ms - (call.align_ms or 0)) % call.every_ms
  local next_ms = tick_ms + call.every_ms - now_ms
  if now_ms < tick_ms or next_ms <= 0 then
    return 0, now_ms, 0
  elseif state and not (is_owner and ttl_ms == next_ms) then
    return 0, tick_ms, ttl_ms
  end
  return 1, tick_ms, next_ms, "running", next_ms
end

return {
  claim_work = claim_work,
  complete_work = complete_work,
  renew_claim = renew_claim,
  release_claim = release_claim,
  claim_tick = claim_tick,
}
