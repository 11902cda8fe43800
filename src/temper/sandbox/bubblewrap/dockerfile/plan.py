"""Interprets a Dockerfile's instructions as stages."""

import dataclasses
import platform
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from temper.sandbox.accounts import is_root
from temper.sandbox.bubblewrap import launch
from temper.sandbox.bubblewrap.arguments import BASE_ENV
from temper.sandbox.bubblewrap.bases.host import host_has_pip
from temper.sandbox.bubblewrap.bases.names import StandIn
from temper.sandbox.bubblewrap.dockerfile.context import BuildContext, CopyArguments
from temper.sandbox.bubblewrap.dockerfile.parser import Instruction, expand, parse
from temper.sandbox.bubblewrap.dockerfile.stage import Copy, CopyFrom, Folder, Run, Stage
from temper.sandbox.protocol import BuildError, Image, ImageSpec

_IGNORED = {"EXPOSE", "LABEL", "MAINTAINER", "ONBUILD", "STOPSIGNAL"}
_FLAGS = {"ADD": {"chmod", "chown", "link"}, "COPY": {"chmod", "chown", "from", "link"}, "RUN": {"network"}}
_VARIABLE_NAME = re.compile(r"\$\{?(\w+)")
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), "")
_PLATFORM = {"PLATFORM": f"linux/{_ARCHITECTURE}", "OS": "linux", "ARCH": _ARCHITECTURE}
MAX_EXPANDED = 4 << 20
"""In characters. Forty lines of `ENV a=$a$a` would fill any memory."""


class BuildPlan:
    """The whole Dockerfile is read first, so that an unsupported line is refused before anything is downloaded."""

    def __init__(self, spec: ImageSpec, pulled: Mapping[str, Image] = {}) -> None:
        """A stage starts with the settings of its image in `pulled`, or else with those of its stand-in."""
        self._given, self._pulled, self._context = spec.args, pulled, BuildContext(spec.context)
        self._global_args = {side + name: value for side in ("BUILD", "TARGET") for name, value in _PLATFORM.items()}
        self._all: list[Stage] = []
        self._named: dict[str, Stage] = {}
        self._count = self._expanded = 0
        self.final = self._outside = Stage("", Image(()), args=self._global_args)
        """The stage that is being read, and at the end the one to build."""
        target = (spec.target or "").lower()
        for instruction in parse(spec.dockerfile):
            if instruction.name == "FROM" and target in self._named:
                break
            self._read(instruction)
        if not self._all:
            raise BuildError("the Dockerfile has no FROM")
        if target and target not in self._named:
            raise BuildError(f"the Dockerfile has no stage {spec.target}")
        needed = {self.final}
        for stage in reversed(self._all):
            needed.update(stage.inputs() if stage in needed else ())
        self.stages = [stage for stage in self._all if stage in needed]
        """The stages that the final one needs, each after its inputs."""

    @property
    def bases(self) -> list[str]:
        return list(dict.fromkeys(stage.base for stage in self.stages if isinstance(stage.base, str)))

    @property
    def other_users(self) -> list[str]:
        users = [action.user for stage in self.stages for action in stage.actions if isinstance(action, Run)]
        return [user for user in (*users, self.final.config.user) if user and not is_root(user)]

    def fits_host(self) -> bool:
        """Whether the host's read-only system folders can serve as a base image."""
        actions = [action for stage in self.stages for action in stage.actions]
        commands = "\n".join(action.command for action in actions if isinstance(action, Run))
        written = [path for action in actions if isinstance(action, Copy) for path in action.files]
        written += [action.target for action in actions if isinstance(action, CopyFrom)]
        read_only = tuple(f"{path}/" for path in (*launch.system_paths(), *launch.system_links()))
        return (
            not re.search(r"\b(apt|apt-get|dpkg|update-alternatives|useradd|adduser)\b", commands)
            and (host_has_pip() or not re.search(r"\b(pip3?|venv)\b", commands))
            and not any(f"{path}/".startswith(read_only) for path in (*written, self.final.config.workdir))
        )

    @property
    def _variables(self) -> dict[str, str]:
        return {**self.final.args, **self.final.config.env}

    def _set(self, **settings: Any) -> None:
        self.final.config = dataclasses.replace(self.final.config, **settings)

    def _read(self, instruction: Instruction) -> None:
        name = instruction.name
        if name == "FROM":
            self.final = self._outside
        elif name != "ARG" and not self._all:
            raise instruction.refuse("a Dockerfile starts with FROM and an image")
        if name in _IGNORED:
            return
        self._check_expansion(instruction)
        for flag, value in instruction.flags.items():
            if name in _FLAGS and flag not in _FLAGS[name] and not (flag == "mount" and "type=cache" in value):
                raise instruction.refuse(f"--{flag} needs Docker or Podman")
        readers: dict[str, Callable[[Instruction], None]] = {
            "ADD": self._copy,
            "ARG": self._arg,
            "CMD": self._cmd,
            "COPY": self._copy,
            "ENTRYPOINT": self._entrypoint,
            "ENV": self._env,
            "FROM": self._from,
            "HEALTHCHECK": self._healthcheck,
            "RUN": self._run,
            "SHELL": self._shell,
            "USER": self._user,
            "VOLUME": self._volume,
            "WORKDIR": self._workdir,
        }
        if name not in readers or not instruction.text:
            raise instruction.refuse("not an instruction with its arguments")
        readers[name](instruction)

    def _check_expansion(self, instruction: Instruction) -> None:
        """Counts what the instruction's variables will expand to, and refuses it before it fills the memory."""
        variables = self._variables
        if instruction.name == "RUN":
            self._expanded += sum(map(len, self.final.shell))
        else:
            texts = [*(instruction.exec_form() or [instruction.text]), *(doc.body for doc in instruction.heredocs)]
            names = _VARIABLE_NAME.findall(" ".join([*texts, *instruction.flags.values()]))
            self._expanded += sum(len(variables.get(name, "")) for name in names)
        self._expanded += len(variables)
        if self._expanded > MAX_EXPANDED:
            raise instruction.refuse(f"the variables expand to more than {MAX_EXPANDED >> 20} MiB")

    def _from(self, instruction: Instruction) -> None:
        name, *naming = instruction.words(self._variables) or [""]
        if naming and (len(naming) != 2 or naming[0].upper() != "AS"):
            raise instruction.refuse("it needs an image, and may have AS and a name")
        if parent := self._named.get(name.lower()):
            self.final = dataclasses.replace(parent, base=parent, args=dict(parent.args), actions=[], sets_cmd=False)
        else:
            self.final = self._image_stage(instruction, name)
        self._all.append(self.final)
        self._named |= {f"#{self._count}": self.final} | {alias.lower(): self.final for alias in naming[1:]}
        self._count += 1

    def _image_stage(self, instruction: Instruction, name: str) -> Stage:
        try:
            stand_in = None if name in self._pulled else StandIn.of(name)
        except BuildError as error:
            raise instruction.refuse(str(error)) from error
        config = self._pulled.get(name) or Image((), stand_in.workdir if stand_in else "/", BASE_ENV)
        stage = Stage(name, config)
        stage.actions += [Folder(config.workdir)] * (config.workdir != "/")
        return stage

    def _arg(self, instruction: Instruction) -> None:
        for word in instruction.words(self._variables):
            name, has_default, default = word.partition("=")
            value = self._given.get(name, default if has_default else self._global_args.get(name))
            if value is not None:
                self.final.args[name] = value

    def _env(self, instruction: Instruction) -> None:
        name, value = [*instruction.text.split(None, 1), ""][:2]
        env = dict(self.final.config.env)
        if "=" not in name:
            env[name] = expand(value, self._variables)
        for word in instruction.words(self._variables) if "=" in name else ():
            name, has_value, value = word.partition("=")
            if not (name and has_value):
                raise instruction.refuse(f"{word!r} is not NAME=VALUE")
            env[name] = value
        self._set(env=env)

    def _workdir(self, instruction: Instruction) -> None:
        self._set(workdir=instruction.path(self.final.config.workdir, expand(instruction.text, self._variables)))
        self.final.actions.append(Folder(self.final.config.workdir, self.final.config.user))

    def _volume(self, instruction: Instruction) -> None:
        self.final.actions += [Folder(instruction.path("/", word)) for word in instruction.words(self._variables)]

    def _user(self, instruction: Instruction) -> None:
        user = expand(instruction.text, self._variables)
        self._set(user=None if is_root(user) else user)

    def _shell(self, instruction: Instruction) -> None:
        if not (shell := instruction.exec_form()):
            raise instruction.refuse("it needs a JSON list")
        self.final.shell = tuple(shell)

    def _argv(self, instruction: Instruction) -> tuple[str, ...]:
        words = instruction.exec_form()
        return (*self.final.shell, instruction.text) if words is None else tuple(words)

    def _cmd(self, instruction: Instruction) -> None:
        self._set(cmd=self._argv(instruction))
        self.final.sets_cmd = True

    def _entrypoint(self, instruction: Instruction) -> None:
        self._set(entrypoint=self._argv(instruction), cmd=self.final.config.cmd if self.final.sets_cmd else ())

    def _healthcheck(self, instruction: Instruction) -> None:
        text = [*instruction.text.split(None, 1), ""][1]  # After CMD. Nothing follows NONE.
        words = dataclasses.replace(instruction, text=text).exec_form()
        self._set(healthcheck=shlex.join(words) if words else text or None)

    def _copy(self, instruction: Instruction) -> None:
        stage, arguments = self.final, CopyArguments.read(instruction, self._variables, self.final.config.workdir)
        if "from" not in instruction.flags:
            stage.actions.append(self._context.copy(instruction, arguments, self._variables))
            return
        name = expand(instruction.flags["from"], self._variables)
        if not (source := self._named.get(f"#{name}") or self._named.get(name.lower())):
            self._all.insert(0, source := self._image_stage(instruction, name))
        if source is stage:
            raise instruction.refuse("a stage cannot copy from itself")
        stage.actions.append(CopyFrom(instruction.label, source, *arguments))

    def _run(self, instruction: Instruction) -> None:
        script, docs, config = instruction.text, instruction.heredocs, self.final.config
        if len(docs) == 1 and re.fullmatch(r"<<\S+", script):
            script = docs[0].body
        else:
            script += "".join(f"\n{doc.body}{doc.name}" for doc in docs)
        shebang = re.match(r"#!(.+)", script)
        argv = instruction.exec_form() or [*self.final.shell, script]
        command = f"{shebang[1]} <(printf %s {shlex.quote(script)})" if shebang else shlex.join(argv)
        env = {name: value for name, value in self._variables.items() if (name, value) != ("HOME", "/root")}
        self.final.actions.append(Run(instruction.label, command, env, config.workdir, config.user))
